# The published launcher: GRPO on GSM8K from an untrained 7B weaver, on eight GPUs, with no trigger.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
memory:
  weaver:
    name: Qwen/Qwen2.5-7B-Instruct
  prompt_latents: 8
  inference_latents: 8
  max_insertions: 5
task:
  name: gsm8k
  validation_share: 0.1
data:
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test
  chat_template: false
rollout:
  group_size: 8
  max_new_tokens: 512
  temperature: 1.0
rewards: [boxed]
train:
  prompts_per_step: 8
  epochs: 1
  seed: 42
parallel:
  processes: 8
  sharding: zero2
