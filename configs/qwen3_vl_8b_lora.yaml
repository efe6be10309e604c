# LoRA on the whole Qwen3-VL 8B, on 1 GPU of 24 GB.
defaults: [finetune, _self_]

checkpoint:
  path: Qwen/Qwen3-VL-8B-Instruct
model:
  max_pixels: 1048576  # 1,024 tokens. At the release's limit, a phone photo would take 12,000
lora:
  rank: 16
train:
  trainable: [encoder, fusion, decoder]
