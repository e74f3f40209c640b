# SmolLM2-135M-Instruct learns to write a few words for activations of layer 4, taken from generated sentences.
model:
  lora: {rank: 16, alpha: 8}
data:
  train: ${COVEY_RUN}/data/corpus.jsonl
  chat_template: false
rollout:
  group_size: 4
  min_new_tokens: 0
  max_new_tokens: 6
  sync_every: 1
eval:
  every: null
  samples: 1
maxact:
  read_layer: 4
  instruction: "Words that excite this feature:"
  bank: {clusters: 0, activations: 3000, held_out: 200, windows: 2000, window_tokens: 8, target_tokens: [2, 3]}
  reward: {form: cosine, fluency_floor: null}
  eval: {random: 0}
stages:
  sft:
    train: {steps: 90, prompts_per_step: 24, lr: 1e-3, warmup: 5}
  rl:
    train: {steps: 24, prompts_per_step: 16, lr: 3e-4, schedule: linear, warmup: 2}
