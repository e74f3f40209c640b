recipe: grpo
about: >-
  SmolLM2-135M-Instruct, fully tuned on one-step word problems for the right answer alone. Each split has its own third
  of the arithmetic. Evaluation allows 300 tokens, so that a gain is not merely that of shorter answers.
data: {kind: problems, sizes: {train: 1000, tune: 100, test: 200}}
measures: [{name: accuracy}]
common:
  model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  data.train: $DATA/train.jsonl
  rewards: [math]
rl:
  rollout.group_size: 8
  rollout.max_new_tokens: 110
  rollout.temperature: 0.7
  train.prompts_per_step: 8
  train.steps: 32
  train.lr: 2.0e-5
  train.schedule: linear
scoring:
  eval.max_new_tokens: 300
  eval.reward: math
