# The settings of BudgetThinker's released RL run, `8ratio_v1`, on four GPUs. The model must have had SFT.
model:
  name: ${SFT_MODEL}
  gradient_checkpointing: true
data:
  train: datasets/train_RL.parquet
  eval: datasets/math500_RL.parquet
  prompt_key: problem
  answer_key: answer
  max_prompt_tokens: 1024
  overlong: drop
train:
  prompts_per_step: 256
  seed: 1
eval:
  budgets: [4000]
output:
  save_every: 1
  keep: 2
parallel:
  processes: 4
  sharding: zero3
  offload: [weights, optimizer, reference]
# These apply once `vllm.enabled` is set.
vllm:
  tensor_parallel: 2
  memory_share: 0.8
report:
  trackers: [tensorboard]
  project: 8ratio_v1
  run_name: 8ratio_v1
