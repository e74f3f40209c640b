"""`rollouts/`: a JSON Lines file for each step and rank, with one group on a line."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.rollouts import Group

if TYPE_CHECKING:
    from covey.training.stage import Stage

FORMAT_VERSION = 1
_NAME = re.compile(r"step(\d+)-rank\d+\.jsonl")


def log_rollouts(stage: Stage[Any], step: int, groups: Sequence[Group]) -> None:
    path = stage.folder / "rollouts" / f"step{step:06d}-rank{stage.world.rank}.jsonl"
    rows = ({"version": FORMAT_VERSION, "step": step, "stage": stage.name, **_describe(group)} for group in groups)
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows), encoding="utf-8")


def forget_rollouts(run: Path, after: int) -> None:
    """Removes the steps that a resumed run will take again."""
    for path in (run / "rollouts").iterdir():
        if (match := _NAME.fullmatch(path.name)) and int(match[1]) > after:
            path.unlink()


def _describe(group: Group) -> dict[str, Any]:
    rollouts = [
        {
            "text": rollout.text,
            "length": len(rollout.response),
            "stop": rollout.stop,
            "rewards": {name: column[index] for name, column in group.rewards.items()},
            "reward": group.totals[index],
            "advantage": group.advantages[index] if group.advantages else None,
            "failure": group.failures.get(index),
            "notes": rollout.notes,
        }
        for index, rollout in enumerate(group.rollouts)
    ]
    prompt = group.prompt
    return {"id": prompt.id, "prompt": prompt.content, "answer": prompt.row.get("answer"), "rollouts": rollouts}
