# The 11B's encoder and fusion at 1120 px tiles, for documents, on 8 GPUs of 80 GB.
defaults: [finetune, _self_]

checkpoint:
  path: meta-llama/Llama-3.2-11B-Vision-Instruct
model:
  tile_size: 1120
train:
  batch_size: 32
