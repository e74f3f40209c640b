recipe: memgen
about: >-
  SFT teaches the weaver responses such as `Subtract. 9 - 4 = 5.`, with a memory after each full stop and after `=`. RL
  trains the trigger to skip those that are not needed. The reasoner needs those at the full stops, and can do without the
  one at `=`. In a trial whose SFT had put none at `=`, one there made it begin the sum again.
  Without an entropy bonus, the trigger kept every memory or none, and stopped exploring before it told the places
  apart. With the bonus, insertions fall on both seeds and accuracy moves by less than 3 points. On seed 1, though, the
  interval does not exclude a loss of 5 points. The control skips memories too, and loses 12 and 37 points by it.
measures: [{name: accuracy, goal: hold, margin: 0.05}, {name: insertions, goal: fall}]
data: {kind: problems, sizes: {train: 1000, tune: 60, test: 120}}
common:
  model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  data.train: $DATA/train.jsonl
  data.system_prompt: Solve.
  memory.prompt_latents: 4
  memory.inference_latents: 4
  memory.delimiters: ".="
  memory.max_insertions: 3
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
  objective.entropy_coef: 0.05
  rollout.group_size: 6
  rollout.max_new_tokens: 18
  rollout.temperature: 0.2
  train.prompts_per_step: 4
  train.steps: 26
  train.lr: 2.0e-4
  train.schedule: linear
  train.min_lr_ratio: 0.25
  train.betas: [0.5, 0.9]
scoring:
  eval.max_new_tokens: 48
  eval.reward: math
