# The settings of open-r1-multimodal for Qwen2-VL.
model:
  name: Qwen/Qwen2-VL-2B-Instruct
  dtype: bfloat16
  gradient_checkpointing: true
data:
  train: lmms-lab/multimodal-open-r1-8k-verified
  max_prompt_tokens: 8192
  overlong: drop
media:
  min_pixels: 3136
  max_pixels: 2359296
rollout:
  group_size: 8
  max_new_tokens: 256
  top_k: 50
train:
  prompts_per_step: 8 # one on each of eight GPUs
  epochs: 1
  lr: 1e-6
  schedule: linear
  max_grad_norm: 1
  seed: 42
parallel:
  sharding: zero3
output:
  save_every: 500
  keep: 8
