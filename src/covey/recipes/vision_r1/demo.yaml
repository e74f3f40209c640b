# SmolVLM-256M-Instruct counts dots. A short warm start teaches the format, with answers that ignore the picture.
model:
  # One 256-pixel view of each picture, which takes 16 tokens.
  processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  train: ${COVEY_RUN}/data/train.jsonl
  eval: ${COVEY_RUN}/data/eval.jsonl
media:
  freeze_vision: true
vision_r1:
  instruction: Think, then answer.
rollout:
  group_size: 4
  max_new_tokens: 24
objective:
  kl_coef: 0
output:
  save_every: 0
stages:
  sft:
    data:
      train: ${COVEY_RUN}/data/warm.jsonl
    train: {method: sft, prompts_per_step: 2, steps: 10, lr: 1e-4}
  rl:
    train: {prompts_per_step: 6, steps: 40, lr: 2e-5}
