recipe: memgen
about: >-
  It starts from the same SFT run as the weaver's experiment, which puts a memory at the first delimiter of every
  response. RL trains the trigger to skip the memories that are not needed.
measures: [{name: accuracy, goal: hold, margin: 0.05}, {name: insertions, goal: fall}]
data: {kind: problems, sizes: {train: 1000, tune: 100, test: 200}}
common:
  model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  data.train: $DATA/train.jsonl
  memory.prompt_latents: 4
  memory.inference_latents: 4
  memory.max_insertions: 1
  memory.projections: identity
  rewards: [math]
sft:
  train.prompts_per_step: 4
  train.steps: 50
  train.lr: 1.0e-3
  train.schedule: linear
  train.betas: [0.9, 0.95]
rl:
  memory.start_from: $START/memory.safetensors
  memory.trigger: {}
  memory.trains: trigger
  memory.sparsity: 0.1
  objective.name: grpo
  rollout.group_size: 8
  rollout.max_new_tokens: 24
  rollout.temperature: 0.7
  train.prompts_per_step: 6
  train.steps: 24
  train.lr: 3.0e-4
  train.schedule: linear
scoring:
  eval.max_new_tokens: 48
  eval.reward: math
