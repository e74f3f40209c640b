"""A reward of your own, beside a built-in one.

    covey train grpo data.train=examples/problems.jsonl 'rewards=[math, {examples/custom_reward.py:shows_work: 0.2}]'

Run as a script, it does the same through the Python API, on rows in memory. Arguments are overrides.
"""

import re
import sys
from typing import Any

import covey


def shows_work(completions: list[str], **columns: Any) -> list[float | None]:
    """Pays for an equation. `columns` has the data's other columns, such as `answer`."""
    return [float(bool(re.search(r"\d\s*[-+*/x×]\s*\d+\s*=", completion))) for completion in completions]


if __name__ == "__main__":
    rows = [{"prompt": f"What is {a} times {b}?", "answer": a * b} for a in range(2, 10) for b in range(2, 10)]
    result = covey.train(
        "grpo",
        {"rollout.max_new_tokens": 32, "train.steps": 3},
        *sys.argv[1:],
        data=rows,
        rewards=["math", {"name": shows_work, "weight": 0.2}],
    )
    print([row["reward/shows_work"] for row in result.metrics])
