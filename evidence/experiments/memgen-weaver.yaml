recipe: memgen
about: >-
  SmolLM2-135M-Instruct is both the frozen reasoner and the weaver, on one-step word problems. SFT teaches responses
  such as `Subtract. 9 - 4 = 5.`, and RL then trains the weaver.
measures: [{name: accuracy}]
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
  rollout.group_size: 8
  rollout.max_new_tokens: 24
  rollout.temperature: 0.7
  train.prompts_per_step: 8
  train.steps: 24
  train.lr: 1.0e-5
  train.schedule: linear
scoring:
  eval.max_new_tokens: 48
  eval.reward: math
