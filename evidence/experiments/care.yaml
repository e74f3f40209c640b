recipe: care
about: >-
  SmolVLM2-256M-Video-Instruct watches one ball roll behind a wall while another stays, and says which of four colours
  will come out. SFT on questions without videos teaches the format: two in three rows reason `Hard to say.`, and the
  third names the colour. Agreement is the share of responses whose answer is the colour that their reasoning names
  last. Only CARE's bonus pays for it, and the arm `grpo` has none. RL stops before accuracy saturates.
data: {kind: rolling, sizes: {warm: 96, train: 40, tune: 32, test: 80}}
measures: [{name: accuracy}, {name: agreement}]
common:
  model.name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  model.processor_kwargs:
    size: {longest_edge: 128}
    max_image_size: {longest_edge: 128}
    image_seq_len: 4
  media.max_frames: 2
  media.min_frame_pixels: null
  media.freeze_vision: true
  care.instruction: Think, then answer.
sft:
  data.train: $DATA/warm.jsonl
  train.prompts_per_step: 4
  train.steps: 24
  train.lr: 1.0e-4
  train.warmup: 2
  train.schedule: linear
rl:
  model.name: $START
  data.train: $DATA/train.jsonl
  care.ref_ema_decay: 0.9
  care.ref_ema_update_every: 1
  rollout.group_size: 6
  rollout.max_new_tokens: 20
  train.prompts_per_step: 4
  train.steps: 12
  train.lr: 1.5e-5
  train.warmup: 2
rivals:
  grpo: {care.bonus_coefficient: 0}
scoring:
  eval.max_new_tokens: 32
  eval.reward: accuracy
