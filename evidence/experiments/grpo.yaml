recipe: grpo
about: >-
  SmolLM2-135M-Instruct, fully tuned on one-step word problems for the right answer alone. Each split has its own third
  of the arithmetic. Evaluation allows 300 tokens, so that a gain is not merely that of shorter answers. The RL arm is
  `make demo`, with the same settings and rows. A first trial, at a rate of 6e-5 with 8 prompts and 4 rollouts each, had
  collapsed by its ninth step, and was stopped unscored. Both controls drifted within three steps to replies that overrun
  the training limit of 48 tokens, and few of their groups had signal after that.
data: {kind: problems, sizes: {train: 1000, tune: 100, test: 200}}
measures: [{name: accuracy}]
common:
  model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  data.train: $DATA/train.jsonl
  rewards: [math]
rl:
  rollout.group_size: 6
  rollout.max_new_tokens: 48
  rollout.temperature: 0.7
  train.prompts_per_step: 10
  train.steps: 40
  train.lr: 2.0e-5
  train.schedule: linear
  train.min_lr_ratio: 0.25
  train.betas: [0.5, 0.99]
scoring:
  eval.max_new_tokens: 300
  eval.reward: math
