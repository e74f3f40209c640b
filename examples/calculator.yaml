# Run from the repository's root, since paths are relative to the current folder.
data:
  system_prompt: To calculate, write <calc>12 * 7</calc>. Put your final answer in \boxed{}.
turns:
  tool: examples/calculator.py:calculate
  stop: [</calc>]
  role: inline
  template: " = {}\n"
  max_turns: 4
