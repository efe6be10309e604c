# LoRA on the whole 90B, on 8 GPUs of 80 GB.
defaults: [finetune, _self_]

checkpoint:
  path: meta-llama/Llama-3.2-90B-Vision-Instruct
lora:
  rank: 16
train:
  trainable: [encoder, fusion, decoder]
  batch_size: 32
