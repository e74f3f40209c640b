model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
rewards: [accuracy, format]
objective:
  kl_coef: 0.04
