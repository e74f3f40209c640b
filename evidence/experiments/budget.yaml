recipe: budget
about: >-
  A LoRA adapter on SmolLM2-135M-Instruct. SFT teaches the control tokens on word problems with budgets of 56 and 64.
  Six in seven of its traces go on after the sum, with a check that adds nothing. RL and evaluation then use a budget of
  40, which SFT never showed and which those traces overrun. A response counts only if it is right and ends by itself in
  time. Two other SFT sets were tried. With one, the short traces were less often right, and RL kept the long ones, since
  the reward docks little for a small overrun. With the other, the start already kept to the budget.
data: {kind: traces, sizes: {warm: 168, train: 400, tune: 40, test: 100}}
measures: [{name: accuracy within the budget}]
common:
  model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  model.lora: {rank: 16, alpha: 32}
  data.system_prompt: Solve.
  budget.note: '(Use at most {budget} tokens.)'
  budget.answer_tokens: 6
  budget.lenient_from: 0
  budget.control_weight: 0
sft:
  data.train: $DATA/warm.jsonl
  train.prompts_per_step: 4
  train.minibatches: 1
  train.steps: 42
  train.lr: 1.5e-3
  train.warmup: 3
  train.schedule: linear
rl:
  model.name: $START
  model.lora: null
  data.train: $DATA/train.jsonl
  budget.tokens: 40
  objective.kl_coef: 0
  rollout.group_size: 5
  train.prompts_per_step: 4
  train.steps: 6
  train.lr: 1.5e-4
  train.schedule: linear
scoring:
  budget.tokens: 40
  eval.score: accuracy_within
  eval.reward: math
  eval.max_new_tokens: 80
