# SmolLM2-135M-Instruct on generated word problems, rewarded for the right answer alone.
data:
  train: ${COVEY_RUN}/data/train.jsonl
  eval: ${COVEY_RUN}/data/eval.jsonl
rollout:
  group_size: 8
  max_new_tokens: 40
rewards: [math]
train:
  prompts_per_step: 4
  steps: 24
  lr: 1e-5
