recipe: memgen
about: >-
  SmolLM2-135M-Instruct is both the frozen reasoner and the weaver, on one-step word problems, with one memory after
  the prompt. Two in three SFT rows give the bare answer (`It is 5`), and the third writes the sum out
  (`Sum: 9 - 4 = 5`). RL is paid for the right answer alone, and must find out through the weaver which habit earns it.
measures: [{name: accuracy}]
data: {kind: guesses, sizes: {warm: 240, train: 400, tune: 60, test: 120}}
common:
  model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  data.system_prompt: Solve.
  memory.prompt_latents: 4
  memory.inference_latents: 4
  memory.max_insertions: 0
  memory.projections: identity
  rewards: [math]
sft:
  data.train: $DATA/warm.jsonl
  train.prompts_per_step: 4
  train.steps: 60
  train.lr: 1.0e-3
  train.schedule: linear
  train.betas: [0.9, 0.95]
rl:
  data.train: $DATA/train.jsonl
  memory.start_from: $START/memory.safetensors
  rollout.group_size: 8
  rollout.max_new_tokens: 16
  rollout.temperature: 0.7
  train.prompts_per_step: 4
  train.steps: 16
  train.lr: 5.0e-5
  train.schedule: linear
scoring:
  eval.max_new_tokens: 32
  eval.reward: math
