"""Which changes to its config a run can be resumed with."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from covey.config.schema import Config

_HARMLESS = (
    "output.*",
    "parallel.*",
    "slurm.*",
    "vllm.*",
    "report.*",
    "eval.*",
    "*.eval.*",
    "data.eval",
    "media.root",
    "model.path",
    "model.attention",
    "model.gradient_checkpointing",
    "rollout.max_rows",
    "rollout.max_logprob_gap",
    "train.micro_batch_tokens",
    "reward_workers.*",
)
"""Layout, logging and evaluation: none changes what is learnt."""


def refused_changes(old: Config, new: Config, stage_reached: int) -> list[str]:
    """One line for each difference that would make the resumed run another run."""
    before, after = old.by_stage(), new.by_stage()
    if list(after)[: len(before)] != list(before):
        key = "stages" if old.stages or new.stages else "train.method"
        return [f"{key}: was {', '.join(before)}, now {', '.join(after)}"]
    lines = []
    for index, (name, config) in enumerate(before.items()):
        was, now = dict(_flatten(config.model_dump(mode="json"))), dict(_flatten(after[name].model_dump(mode="json")))
        allowed = [*_HARMLESS, "stages*"]
        if index >= stage_reached and _extends(config, after[name]):
            allowed += ["train.steps", "train.epochs"]
        changed = [key for key in was | now if was.get(key) != now.get(key)]
        where = f" (stage {name})" if len(before) > 1 else ""
        lines += [
            f"{key}{where}: was {was.get(key)!r}, now {now.get(key)!r}"
            for key in changed
            if not any(fnmatchcase(key, pattern) for pattern in allowed)
        ]
    return lines


def _extends(old: Config, new: Config) -> bool:
    if old.train.steps is not None and new.train.steps is not None:
        return new.train.steps >= old.train.steps
    return old.train.steps == new.train.steps and (new.train.epochs or 1) >= (old.train.epochs or 1)


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
