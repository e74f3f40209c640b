# Grade-school maths, through all three stages.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
memory:
  trigger:
    name: Qwen/Qwen2.5-0.5B-Instruct
task:
  name: gsm8k
  validation_share: 0.1
data:
  train: openai/gsm8k:main@train
  eval: openai/gsm8k:main@test
rollout:
  max_new_tokens: 1024
rewards: [boxed]
stages:
  sft:
    train: {method: sft, epochs: 2}
  grpo:
    train: {epochs: 1}
  trigger:
    memory: {trains: trigger}
    task: {max_rows: 500}
    objective: {name: grpo}
    train: {epochs: 2}
