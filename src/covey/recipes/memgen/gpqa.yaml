# Graduate-level multiple choice. The questions of data.eval (Diamond) are removed from data.train.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
memory:
  trigger:
    name: Qwen/Qwen2.5-0.5B-Instruct
task:
  name: gpqa
  validation_share: 0.1
data:
  train: Idavidrein/gpqa:gpqa_main@train
  eval: Idavidrein/gpqa:gpqa_diamond@train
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
