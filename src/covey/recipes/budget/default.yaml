# BudgetThinker's RL stage, at a batch size for one process. `budget/both` puts SFT in front of it.
data:
  system_prompt: 'Work the problem out, and write your final answer inside \boxed{}.'
rollout:
  group_size: 5
  max_new_tokens: 10000
  top_p: 0.9
# The parts have no weight of their own; they are listed so that each is logged.
rewards: [reason_with_in_limit, {accuracy: 0}, {final_answer: 0}, {within_limit: 0}]
objective:
  normaliser: token
  std_epsilon: 1e-6
  clip_low: 0.2
  clip_high: 0.3
  dual_clip: 3.0
  kl_coef: 0.01
  kl_estimator: low_var_kl
train:
  prompts_per_step: 8
  minibatches: 2
  epochs: 8
  lr: 1e-6
  weight_decay: 0.01
