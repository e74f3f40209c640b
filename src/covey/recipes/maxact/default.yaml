# SFT on a bank of directions, then Dr. GRPO on the same adapter. Give data.train: a corpus, or a bank's folder.
model:
  lora: {rank: 64, alpha: 16, rank_stabilised: true}
data:
  template_kwargs: {enable_thinking: false}
rollout:
  group_size: 8
  min_new_tokens: 16
  max_new_tokens: 96
  sync_every: 10
rewards: []
objective:
  name: dr_grpo
  normaliser: token
  ratio_to: sampler
  ratio_cap: 2
  kl_estimator: low_var_kl
eval:
  samples: 4
output:
  save_every: 500
stages:
  sft:
    train: {method: sft, epochs: 1, prompts_per_step: 64, lr: 3e-5, schedule: linear, warmup: 0.02}
  rl:
    train: {steps: 30000, prompts_per_step: 256, lr: 1e-6}
    eval: {every: 25}
