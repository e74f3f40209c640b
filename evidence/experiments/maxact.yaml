recipe: maxact
about: >-
  A LoRA adapter on SmolLM2-135M-Instruct writes exactly four tokens for an activation of layer 4, taken from generated
  sentences. SFT is stopped early, which leaves RL room. The gap is a text's peak cosine with its own direction, less
  its peak with another text's (`shuffled`), so text that excites every direction gains nothing. The length is fixed
  because, where it was free, RL learned mostly to write more, which raises both peaks. That run is in the last table.
data: {kind: directions, sizes: {train: 1200, tune: 200, test: 200}}
measures: [{name: gap}]
common:
  model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  model.lora: {rank: 16, alpha: 8}
  data.chat_template: false
  rollout.min_new_tokens: 4
  rollout.max_new_tokens: 4
  rollout.sync_every: 1
  eval.samples: 1
  maxact.read_layer: 4
  maxact.instruction: "Words that excite this feature:"
  maxact.bank: {clusters: 0, window_tokens: 8, target_tokens: [2, 3]}
  maxact.reward: {form: cosine, fluency_floor: null}
  maxact.eval.random: 0
# The recipe always scores some held-out directions as it trains. It gets two of the tuning split's.
sft:
  stages.rl: null
  data.train: $DATA/train
  data.eval: $DATA/tune
  eval.limit: 2
  train.prompts_per_step: 24
  train.steps: 40
  train.lr: 1.0e-3
  train.warmup: 5
  train.schedule: linear
rl:
  stages.sft: null
  model.name: $START
  model.lora: null
  data.train: $DATA/train
  data.eval: $DATA/tune
  eval.limit: 2
  rollout.group_size: 4
  train.prompts_per_step: 16
  train.steps: 16
  train.lr: 3.0e-4
  train.warmup: 2
  train.schedule: linear
scoring:
  eval.limit: null
  eval.max_new_tokens: 4
  maxact.eval.score: gap
