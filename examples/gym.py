"""Tasks and a scorer from reasoning-gym (`pip install reasoning-gym`): sums and differences of small numbers.

    python examples/gym.py runs/gym

It trains SmolLM2, then compares it with the starting model on questions that training never drew. Further arguments
are overrides. Any of the library's other tasks goes in `TASK`, with its options.
"""

import json
import sys
from typing import Any

import reasoning_gym

import covey
from covey.kit import final_answer, last_reply

TASK = {"name": "chain_sum", "min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}
TRAIN, HELD_OUT = 400, 100


def gym_score(completion_turns: list[list[covey.Turn]], entry: list[str]) -> list[float]:
    """covey finds each response's final answer, and the task's own scorer judges it."""
    scores = []
    for reply, item in zip(map(last_reply, completion_turns), map(json.loads, entry), strict=True):
        scorer = reasoning_gym.get_score_answer_fn(item["metadata"]["source_dataset"])
        scores.append(float(scorer(final_answer(reply.content, reply.cut_off), item)))
    return scores


def distinct_rows() -> list[dict[str, Any]]:
    """The generator repeats itself, so two seeds would not give two separate sets."""
    entries = reasoning_gym.create_dataset(**TASK, size=2 * (TRAIN + HELD_OUT), seed=0)
    rows = {e["question"]: {"prompt": e["question"], "answer": e["answer"], "entry": json.dumps(e)} for e in entries}
    return list(rows.values())


if __name__ == "__main__":
    folder, *overrides = sys.argv[1:]
    rows = distinct_rows()
    settings = {
        "rewards": [f"{__file__}:gym_score"],
        "rollout": {"group_size": 6, "max_new_tokens": 24, "temperature": 0.8},
        "train": {"steps": 10, "prompts_per_step": 5, "lr": 2e-5, "schedule": "linear"},
        "eval.max_new_tokens": 64,
    }
    run = covey.train("grpo", settings, *overrides, data=rows[HELD_OUT:][:TRAIN], output=folder)
    print(json.dumps(covey.evaluate(run, data=rows[:HELD_OUT]), indent=2))
