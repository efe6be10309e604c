"""LoRA adapters: their arithmetic, their files, and a base seen through one."""
