"""Scores a policy on held-out prompts. It draws on no randomness that training uses."""

from statistics import fmean
from typing import Any

from covey.data.tasks import Progress, Task
from covey.rewards.base import apply_rewards
from covey.training.stage import Stage


def evaluate(stage: Stage[Any], task: Task) -> dict[str, Any]:
    config = stage.config
    settings = config.rollout.model_copy(
        update={
            "group_size": 1,
            "temperature": config.eval.temperature,
            "max_new_tokens": config.eval.max_new_tokens or config.rollout.max_new_tokens,
        }
    )
    rows = stage.world.share(range(min(len(task), config.eval.limit or len(task))))
    groups = stage.learner.sample([task.prompt(row, Progress()) for row in rows], settings)
    [reward] = stage.rewards([config.eval.reward or config.rewards[0]])
    try:
        apply_rewards([reward], groups)
    finally:
        reward.close()
    scores = stage.world.gather([group.rewards[reward.name][0] or 0.0 for group in groups])
    return {"score": fmean(scores), "n": len(scores)}
