recipe: vision-r1
about: >-
  SmolVLM-256M-Instruct counts one to four dots, through a frozen tower. Two in three SFT rows guess 2 whatever the
  picture shows, and the third counts. Guessing scores 0.25. From the demo's SFT, whose answers all ignore the picture,
  20 steps of this size did not raise the training reward, and that trial was stopped unscored.
data: {kind: dots, sizes: {warm: 60, train: 40, tune: 40, test: 80}}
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
  train.prompts_per_step: 3
  train.steps: 20
  train.lr: 1.0e-4
  train.schedule: linear
rl:
  model.name: $START
  data.train: $DATA/train.jsonl
  rollout.group_size: 6
  rollout.max_new_tokens: 24
  train.prompts_per_step: 4
  train.steps: 16
  train.lr: 2.0e-5
  train.schedule: linear
scoring:
  eval.max_new_tokens: 32
  eval.reward: accuracy
