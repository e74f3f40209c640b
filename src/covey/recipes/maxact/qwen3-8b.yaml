# The model and layer for which the default settings were probably chosen.
model:
  name: Qwen/Qwen3-8B
maxact:
  read_layer: 27
