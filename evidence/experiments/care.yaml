recipe: care
about: >-
  SmolVLM2-256M-Video-Instruct watches one ball roll behind a wall while another stays, and picks the colour that will
  come out, from four options. SFT on questions without videos teaches the format. Agreement is the share of responses
  whose answer is the option that their reasoning names last. The arm `grpo` has no consistency bonus. The decoy, eight
  colours and small balls are meant to keep both methods below 100%.
data: {kind: rolling, sizes: {warm: 240, train: 160, tune: 96, test: 200}}
measures: [{name: accuracy}, {name: agreement}]
common:
  model.name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  model.processor_kwargs:
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
  media.max_frames: 2
  media.min_frame_pixels: null
  media.freeze_vision: true
  care.instruction: Think, then answer.
sft:
  data.train: $DATA/warm.jsonl
  train.prompts_per_step: 6
  train.steps: 40
  train.lr: 1.0e-4
  train.warmup: 2
  train.schedule: linear
rl:
  model.name: $START
  data.train: $DATA/train.jsonl
  care.ref_ema_decay: 0.9
  care.ref_ema_update_every: 1
  rollout.group_size: 6
  rollout.max_new_tokens: 24
  train.prompts_per_step: 4
  train.steps: 36
  train.lr: 1.5e-5
  train.warmup: 4
  train.schedule: linear
rivals:
  grpo: {care.bonus_coefficient: 0}
scoring:
  eval.max_new_tokens: 32
  eval.reward: accuracy
