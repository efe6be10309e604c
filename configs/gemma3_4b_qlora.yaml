# LoRA on the whole Gemma 3 4B with its frozen weights in 4 bits, on 1 GPU of 12 GB.
defaults: [gemma3_4b_lora, _self_]

model:
  quantize: nf4
