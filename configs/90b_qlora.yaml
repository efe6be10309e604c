# LoRA on the whole 90B with its frozen weights in 4 bits, on 1 GPU of 80 GB or 2 GPUs of 48 GB.
defaults: [90b_lora, _self_]

model:
  quantize: nf4
