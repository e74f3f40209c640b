recipe: memgen
about: >-
  SFT teaches the weaver responses such as `Subtract. 9 - 4 = 5.`, with a memory after each full stop. The reasoner
  needs the first to go on to the sum, and the second to stop. RL and evaluation offer a third place, after `=`, where SFT
  put none. The start inserts at all three, and RL trains the trigger to skip what is not needed.
measures: [{name: accuracy, goal: hold, margin: 0.05}, {name: insertions, goal: fall}]
data: {kind: problems, sizes: {train: 1000, tune: 60, test: 120}}
common:
  model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  data.train: $DATA/train.jsonl
  data.system_prompt: Solve.
  memory.prompt_latents: 4
  memory.inference_latents: 4
  memory.max_insertions: 2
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
  memory.delimiters: ".="
  memory.max_insertions: 3
  objective.name: grpo
  rollout.group_size: 6
  rollout.max_new_tokens: 18
  rollout.temperature: 0.2
  train.prompts_per_step: 4
  train.steps: 18
  train.lr: 1.0e-4
  train.schedule: linear
scoring:
  memory.delimiters: ".="
  memory.max_insertions: 3
  eval.max_new_tokens: 48
  eval.reward: math
