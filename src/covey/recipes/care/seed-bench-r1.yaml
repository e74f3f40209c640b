# The settings of GRPO-CARE's launcher. Set data.train to annotations/training_6k.jsonl, and data.eval to its folder.
model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  dtype: bfloat16
  gradient_checkpointing: true
data:
  max_prompt_tokens: 16384
care:
  bonus_coefficient: 0.5
  confidence_upper_bound: 0.95
  consistency_margin: 0.01
  ref_ema_decay: 0.995
  ref_ema_update_every: 10
  len_control: false
rollout:
  group_size: 8
  top_p: 0.95
  top_k: 50
train:
  prompts_per_step: 4 # one on each of four GPUs
  epochs: 1
  lr: 1e-6
  schedule: cosine
  weight_decay: 0.01
  max_grad_norm: 5
  seed: 42
eval:
  max_new_tokens: 1024
parallel:
  sharding: zero3
output:
  save_every: 500
  weights_only: true
