model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
media:
  min_pixels: 3136
  max_pixels: 200704
  min_frame_pixels: 100352
  max_frame_pixels: 105369
rewards: [accuracy, format]
rollout:
  max_new_tokens: 768
