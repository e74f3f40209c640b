recipe: budget
about: >-
  A LoRA adapter on SmolLM2-135M-Instruct. SFT teaches the control tokens on word problems worked in 48, 64 or 80
  tokens. RL and evaluation then use budgets of 40 and 56, which SFT never showed and which its longer traces overrun.
  A response counts only if it is right and ends by itself within its budget.
data: {kind: traces, sizes: {warm: 360, train: 600, tune: 100, test: 200}}
measures: [{name: accuracy within the budget}]
common:
  model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  model.lora: {rank: 16, alpha: 32}
  data.system_prompt: 'Put the answer in \boxed{}.'
  budget.note: '(Use at most {budget} tokens.)'
  budget.answer_tokens: 6
  budget.lenient_from: 0
  budget.control_weight: 0
sft:
  data.train: $DATA/warm.jsonl
  train.prompts_per_step: 6
  train.minibatches: 1
  train.steps: 60
  train.lr: 1.5e-3
  train.warmup: 3
  train.schedule: linear
rl:
  model.name: $START
  model.lora: null
  data.train: $DATA/train.jsonl
  budget.curriculum: [56, 40]
  budget.mixed: [40, 56]
  budget.phase_steps: 4
  train.prompts_per_step: 6
  train.steps: 30
  train.lr: 1.0e-4
  train.schedule: linear
scoring:
  eval.budgets: [40, 56]
  eval.score: accuracy_within
  eval.reward: math
  eval.max_new_tokens: 80
