"""LoRA throughput on one GPU, beside transformers with PEFT and Unsloth."""
