"""LoRA adapters: the low-rank update, PEFT's files, and merging into a base model."""
