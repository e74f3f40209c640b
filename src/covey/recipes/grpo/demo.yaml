# SmolLM2-135M-Instruct on generated word problems, rewarded for the right answer alone.
data:
  train: ${COVEY_RUN}/data/train.jsonl
  eval: ${COVEY_RUN}/data/eval.jsonl
rollout:
  group_size: 6
  max_new_tokens: 48
  temperature: 0.7  # At 1, so small a model rarely keeps a sum straight, and most groups are all wrong.
rewards: [math]
eval:
  max_new_tokens: 300  # Room to finish, so that the gain is not that of shorter answers.
train:
  prompts_per_step: 10
  steps: 40
  lr: 2e-5  # A trial at 6e-5 collapsed within eight steps.
  schedule: linear
  min_lr_ratio: 0.25
  betas: [0.5, 0.99]  # Momentum of 0.9 would spread each gradient over a quarter of so short a run.
