# LoRA on the whole 11B, on 1 GPU of 48 GB.
defaults: [finetune, _self_]

checkpoint:
  path: meta-llama/Llama-3.2-11B-Vision-Instruct
lora:
  rank: 16
train:
  trainable: [encoder, fusion, decoder]
