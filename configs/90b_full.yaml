# The 90B with every weight trained, on 64 GPUs of 80 GB in nodes of 8.
defaults: [finetune, _self_]

checkpoint:
  path: meta-llama/Llama-3.2-90B-Vision-Instruct
train:
  trainable: [encoder, fusion, decoder]
  batch_size: 128
optimizer:
  lr: 5.0e-6
