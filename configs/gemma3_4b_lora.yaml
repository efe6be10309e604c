# LoRA on the whole Gemma 3 4B, on 1 GPU of 24 GB.
defaults: [finetune, _self_]

checkpoint:
  path: google/gemma-3-4b-it
lora:
  rank: 16
train:
  trainable: [encoder, fusion, decoder]
