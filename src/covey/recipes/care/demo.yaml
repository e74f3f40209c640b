# SmolVLM2-256M says what will come out from behind a wall. The warm start has no videos.
model:
  # Each frame, and the current observation, is one 256-pixel view, which takes 16 tokens.
  processor_kwargs:
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  train: ${COVEY_RUN}/data/annotations/training.jsonl
  eval: ${COVEY_RUN}/data/annotations
media:
  max_frames: 2
  min_frame_pixels: null
  freeze_vision: true
care:
  instruction: Think, then answer.
  # The run is short, so the reference must follow faster than in the paper.
  ref_ema_decay: 0.9
  ref_ema_update_every: 1
rollout:
  group_size: 6
  max_new_tokens: 24
output:
  save_every: 0
stages:
  sft:
    data:
      train: ${COVEY_RUN}/data/annotations/warm_start.jsonl
    train: {method: sft, prompts_per_step: 6, steps: 40, lr: 1e-4, warmup: 2, schedule: linear}
  rl:
    train: {prompts_per_step: 4, steps: 36, lr: 1.5e-5, warmup: 4, schedule: linear}
