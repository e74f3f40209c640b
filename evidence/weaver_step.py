"""How far does Adam's first step move MemGen's policy, and through which of the weaver's weights?

    python -m evidence.weaver_step [key=value ...]

It takes one RL step from the weaver experiment's starting point, and rescores that step's rollouts with parts of the
update applied. Arguments are settings of that step.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import covey
from covey import Group, Hook, Parts, Stage
from covey.recipes.memgen import Memgen

from .experiment import RL, START, read_experiments
from .running import Runner

_PARTS = {"all": ("", 1.0), "a tenth": ("", 0.1)} | {
    name: (name, 1.0) for name in ("project_in", "project_out", "queries", "lora")
}
"""For each row of the table, what its weights' names contain, and the share of the update that they take."""


class Dissect(Hook):
    def __init__(self, stage: Stage[Any]) -> None:
        self._before = stage.learner.weights.snapshot()

    def after_step(self, stage: Stage[Any], groups: Sequence[Group]) -> dict[str, float]:
        before, after, mixed = self._before.tensors, *(stage.learner.weights.snapshot() for _ in range(2))
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        sampled = [torch.tensor(stage.policy.choices(rollout)) for rollout in rollouts]
        advantages = [advantage for group in groups for advantage in group.advantages]
        found: dict[str, float] = {}
        for label, (part, share) in _PARTS.items():
            for name, tensor in mixed.tensors.items():
                tensor.copy_(before[name].lerp(after.tensors[name], share if part in name else 0.0))
            scored = stage.under(mixed.applied)(groups)
            shifts = [scored[rollout].cpu() - old for rollout, old in zip(rollouts, sampled, strict=True)]
            found |= {f"{label}/{key}": value for key, value in _describe(shifts, advantages).items()}
        return found


def _describe(shifts: list[Tensor], advantages: list[float]) -> dict[str, float]:
    """`shifts` are each rollout's changes in log-probability. `gain` is positive if they follow the advantages."""
    tokens = torch.cat(shifts)
    return {
        "kl": float((tokens.exp() - 1 - tokens).sum()) / len(shifts),
        "largest": float(tokens.abs().max()),
        "gain": sum(a * float(own.sum()) for a, own in zip(advantages, shifts, strict=True)) / len(shifts),
    }


class Dissected(Memgen):
    def assemble(self, stage: Stage[Any]) -> Parts:
        parts = super().assemble(stage)
        parts.hooks.append(Dissect(stage))
        return parts


def dissect(runner: Runner, overrides: Sequence[str]) -> dict[str, Any]:
    """The step's metrics."""
    runner.train(START)
    settings = runner.filled(runner.experiment.settings(RL, 0))
    with TemporaryDirectory() as scratch:
        run = covey.train(Dissected, settings, *overrides, "train.steps=1", "train.warmup=0", output=f"{scratch}/run")
        return run.metrics[0]


if __name__ == "__main__":
    here = Path(__file__).parent
    runner = Runner(read_experiments()["memgen-weaver"], here.parent / "runs" / "evidence", here / "results")
    row = dissect(runner, sys.argv[1:])
    print(*(f"{key} {row[key]:.3g}" for key in ("lr", "reward", "signal", "logprob_gap", "grad_norm")), sep=", ")
    print(f"{'Update':12} {'KL a response':>14} {'Largest shift':>14} {'Gain':>10}")
    for label in _PARTS:
        print(f"{label:12} {row[f'{label}/kl']:14.2g} {row[f'{label}/largest']:14.2g} {row[f'{label}/gain']:10.2g}")
