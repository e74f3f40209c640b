# Python functions, rewarded for passing their tests. The data is divided 70/10/20.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
memory:
  trigger:
    name: Qwen/Qwen2.5-0.5B-Instruct
task:
  name: kodcode
  validation_share: 0.1
  test_share: 0.2
data:
  train: KodCode/KodCode-Light-RL-10K@train
rollout:
  max_new_tokens: 1024
rewards: [code]
reward_workers:
  timeout: 120  # One call runs a whole group's solutions in turn.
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
