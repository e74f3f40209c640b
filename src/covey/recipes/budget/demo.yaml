# SmolLM2-135M-Instruct learns to work word problems within 48, 64 or 80 tokens.
model:
  lora: {rank: 16, alpha: 32}
data:
  train: ${COVEY_RUN}/data/train.jsonl
  eval: ${COVEY_RUN}/data/eval.jsonl
  system_prompt: 'Put the answer in \boxed{}.'
budget:
  traces: ${COVEY_RUN}/data/traces.jsonl
  note: '(Use at most {budget} tokens.)'
  curriculum: [80, 64, 48]
  mixed: [48, 64, 80]
  phase_steps: 1
  answer_tokens: 6
  lenient_from: 0
  control_weight: 0
eval:
  budgets: [48, 80]
  limit: 100
  score: following
  # This grader also reads an answer without a box, so the starting model is not marked down for its format.
  reward: math
output:
  save_every: 20
stages:
  sft:
    train: {method: sft, prompts_per_step: 6, minibatches: 1, steps: 60, lr: 1.5e-3, warmup: 3, schedule: linear}
  rl:
    train: {prompts_per_step: 4, steps: 8, lr: 5e-5}
