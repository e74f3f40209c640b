# The settings of open-r1-multimodal's launcher for Aria.
model:
  name: rhymes-ai/Aria
  dtype: bfloat16
  attention: eager
  gradient_checkpointing: true
data:
  train: luodian/mini_cot_80k
  max_prompt_tokens: 8192
  overlong: drop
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
