# The paper's SFT on `budget.traces`, then RL from its result.
stages:
  sft:
    train:
      method: sft
      prompts_per_step: 128
      minibatches: 1
      epochs: 6
      lr: 2e-5
      schedule: cosine
      weight_decay: 0
  rl: {}
