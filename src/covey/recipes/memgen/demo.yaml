# SmolLM2-135M-Instruct as reasoner, weaver and trigger, on generated word problems.
memory:
  trigger: {}
  prompt_latents: 4
  inference_latents: 4
  max_insertions: 1
  projections: identity
data:
  train: ${COVEY_RUN}/data/train.jsonl
  eval: ${COVEY_RUN}/data/eval.jsonl
rollout:
  group_size: 4
  max_new_tokens: 24
  temperature: 0.7
eval:
  max_new_tokens: 160  # The bare reasoner is wordy, and cutting it off would flatter the memory.
rewards: [math]
stages:
  sft:
    train: {method: sft, steps: 60, lr: 1e-3, schedule: linear, betas: [0.9, 0.95]}
  grpo:
    train: {steps: 6, prompts_per_step: 6, lr: 5e-6, schedule: constant}
  trigger:
    memory: {trains: trigger}
    objective: {name: grpo}
    train: {steps: 10, prompts_per_step: 4, lr: 3e-4, schedule: constant}
