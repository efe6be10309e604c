# LoRA on the whole Qwen3-VL 8B with its frozen weights in 4 bits, on 1 GPU of 12 GB.
defaults: [qwen3_vl_8b_lora, _self_]

model:
  quantize: nf4
