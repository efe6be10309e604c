# LoRA on the whole SmolVLM-256M. With model.tile_size=256 model.max_tiles=1, 2 CPU cores will do.
defaults: [finetune, _self_]

checkpoint:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
lora:
  rank: 16
train:
  trainable: [encoder, fusion, decoder]
  batch_size: 4
optimizer:
  lr: 1.5e-4
