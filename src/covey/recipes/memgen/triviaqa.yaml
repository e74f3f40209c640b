# Questions answered by searching, with a fresh memory before each turn. Give search.passages or search.url.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
memory:
  max_insertions: 0
task:
  name: triviaqa
data:
  train: mandarjoshi/trivia_qa:rc.wikipedia.nocontext@train
  eval: mandarjoshi/trivia_qa:rc.wikipedia.nocontext@validation
turns:
  tool: search
  max_turns: 5
  max_scored_turns: 8
  stop: ["</search>", "</answer>"]
  template: <information>{}</information>
rollout:
  max_new_tokens: 1024
  temperature: 0.5
rewards: [trivia]
eval:
  reward: trivia_exact
objective:
  name: grpo
stages:
  sft:
    data: {train: "Solaris99/AgentBank:triviaqa@train"}
    task: {validation_share: 0.1}
    train: {method: sft, epochs: 2}
  grpo:
    train: {epochs: 2}
