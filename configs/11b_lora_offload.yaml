# LoRA on the whole 11B with its weights in host memory, on 1 GPU of 16 GB.
defaults: [11b_lora, _self_]

mesh:
  cpu_offload: true
