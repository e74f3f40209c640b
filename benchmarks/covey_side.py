"""`covey.train` on a workload."""

import covey
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, Workload, scatter


def run(workload: Workload, steps: int, dtype: str, folder: str) -> list[dict[str, float]]:
    """Trains for `steps` steps with covey's default layout, and returns each step's metrics."""
    return covey.train(
        model={"name": workload.model, "dtype": dtype},
        data={"train": workload.rows(steps), "shuffle": False},
        rewards=[scatter],
        rollout={
            "group_size": GROUP_SIZE,
            "min_new_tokens": workload.new_tokens,
            "max_new_tokens": workload.new_tokens,
        },
        train={"prompts_per_step": workload.prompts_per_step, "steps": steps, "lr": LEARNING_RATE},
        output={"dir": folder, "save_every": 0},
    ).metrics
