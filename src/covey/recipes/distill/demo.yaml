# SmolLM2-360M-Instruct teaches SmolLM2-135M-Instruct on generated word problems. No reward is used in training.
teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: ${COVEY_RUN}/data/train.jsonl
  eval: ${COVEY_RUN}/data/eval.jsonl
rollout:
  group_size: 4
  max_new_tokens: 40  # A response that is cut off still has a teacher's score for each token.
  temperature: 0.7
eval:
  max_new_tokens: 160
  kl_limit: 48
train:
  prompts_per_step: 3
  steps: 28
  lr: 4e-5
  warmup: 4
  schedule: linear
