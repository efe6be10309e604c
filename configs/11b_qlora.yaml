# LoRA on the whole 11B with its frozen weights in 4 bits, on 1 GPU of 12 GB for short text.
defaults: [11b_lora, _self_]

model:
  quantize: nf4
