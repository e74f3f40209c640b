# SmolVLM2-256M says what will come out from behind a wall. The warm start's answers ignore the video.
model:
  # Each frame, and the current observation, is one 128-pixel view, which takes 4 tokens.
  processor_kwargs:
    size: {longest_edge: 128}
    max_image_size: {longest_edge: 128}
    image_seq_len: 4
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
  group_size: 4
  max_new_tokens: 24
output:
  save_every: 0
stages:
  sft:
    data:
      train: ${COVEY_RUN}/data/annotations/warm_start.jsonl
    train: {method: sft, prompts_per_step: 2, steps: 10, lr: 5e-5}
  rl:
    train: {prompts_per_step: 4, steps: 40, lr: 1e-5, warmup: 5}
