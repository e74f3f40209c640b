# With no preset: one stage of GRPO on the weaver, and a memory at every delimiter.
objective:
  name: bnpo
train:
  lr: 1e-5
  schedule: cosine
  warmup: 0.1
turns:
  keep_latents: false
