# The 11B with every weight trained, on 8 GPUs of 80 GB.
defaults: [finetune, _self_]

checkpoint:
  path: meta-llama/Llama-3.2-11B-Vision-Instruct
train:
  trainable: [encoder, fusion, decoder]
  batch_size: 64
optimizer:
  lr: 1.0e-5
