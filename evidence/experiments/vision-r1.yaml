recipe: vision-r1
about: >-
  SmolVLM-256M-Instruct counts one to four dots, through a frozen tower. Ten SFT steps teach the format, with answers
  that are unrelated to the pictures. Guessing scores 0.25.
data: {kind: dots, sizes: {warm: 32, train: 240, tune: 100, test: 200}}
measures: [{name: accuracy}]
common:
  model.name: HuggingFaceTB/SmolVLM-256M-Instruct
  model.processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
  media.freeze_vision: true
  vision_r1.instruction: Think, then answer.
  objective.kl_coef: 0
sft:
  data.train: $DATA/warm.jsonl
  train.prompts_per_step: 2
  train.steps: 10
  train.lr: 1.0e-4
rl:
  model.name: $START
  data.train: $DATA/train.jsonl
  rollout.group_size: 4
  rollout.max_new_tokens: 24
  train.prompts_per_step: 6
  train.steps: 40
  train.lr: 2.0e-5
scoring:
  eval.max_new_tokens: 32
  eval.reward: accuracy
