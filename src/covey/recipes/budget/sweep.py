"""Evaluation over a sweep of budgets."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from covey import Progress, Prompt, Rollout, Task
from covey.kit import RewardConfig, apply_rewards, derive_seed, estimate, sample_held_out

from . import report
from .config import BudgetConfig
from .tasks import BudgetTask

if TYPE_CHECKING:
    from covey import Stage

log = logging.getLogger(__name__)

_SCORES = ("accuracy", "accuracy_within", "following")


@dataclass(frozen=True)
class Outcome:
    correct: float | None
    """None for a problem without a gold answer."""
    length: int
    """L, before any forced answer."""
    unaided: bool
    """Whether the response ended by itself."""

    @classmethod
    def of(cls, rollout: Rollout, correct: float | None) -> Outcome:
        length = rollout.notes.get("length_before_answer", len(rollout.tokens))
        return cls(correct, length, rollout.stop == "stop" and not rollout.notes["forced_answer"])

    def follows(self, budget: int) -> bool:
        return self.unaided and self.length <= budget


def measure(budget: int, outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    """`following` is the share that ended unaided within B, and `utilisation` is the mean L / B of those.

    `accuracy_within` counts only those as right.
    """
    graded = [outcome.correct for outcome in outcomes if outcome.correct is not None]
    within = [outcome.length for outcome in outcomes if outcome.follows(budget)]
    return {
        "accuracy": fmean(graded) if graded else None,
        "accuracy_within": _mean(o.correct and o.correct * o.follows(budget) for o in outcomes),
        "following": len(within) / len(outcomes),
        "utilisation": fmean(within) / budget if within else None,
        "length": fmean(outcome.length for outcome in outcomes),
    }


def evaluate(stage: Stage[BudgetConfig], task: BudgetTask) -> dict[str, Any]:
    """A problem's score is its mean over the budgets, so intervals and comparisons are over problems."""
    config, budgets = stage.config, stage.config.sweep
    problems = range(min(len(task), config.eval.limit or len(task)))
    sweep = _Sweep(task, [(problem, budget) for problem in problems for budget in budgets], config.eval.max_new_tokens)
    outcomes = dict(stage.world.gather(_answer(stage, sweep)))

    table = {budget: measure(budget, [o for p in problems for o in outcomes[p, budget]]) for budget in budgets}
    # The name follows the figures, so that no later evaluation replaces another's plot.
    name = f"step{stage.step}-{derive_seed(repr(table)) % 16**6:06x}.png"
    stage.world.on_main(lambda: report.publish(table, stage.folder / "sweeps" / name))

    scores = [_mean(measure(b, outcomes[problem, b])[config.eval.score] for b in budgets) for problem in problems]
    means = {key: _mean(row[key] for row in table.values()) for key in _SCORES}
    return (
        estimate(scores, task)
        | {"metric": config.eval.score}
        | means
        | {f"{key}@{b}": value for b, row in table.items() for key, value in row.items()}
    )


@dataclass
class _Sweep(Task):
    task: BudgetTask
    pairs: list[tuple[int, int]]
    """Each prompt's problem and budget."""
    most: int | None

    def __len__(self) -> int:
        return len(self.pairs)

    def prompt(self, index: int, progress: Progress) -> Prompt:
        return self.task.answering(*self.pairs[index], self.most)


def _answer(stage: Stage[BudgetConfig], sweep: _Sweep) -> list[tuple[tuple[int, int], list[Outcome]]]:
    """This rank's outcomes, by problem and budget."""
    settings = stage.config.eval
    temperature = settings.temperature or (stage.config.rollout.temperature if settings.samples > 1 else 0)
    groups = sample_held_out(stage, sweep, settings.samples, temperature, range(len(sweep)))
    with closing(stage.rewards([settings.reward or RewardConfig(name="accuracy")])[0]) as grader:
        apply_rewards([grader], list(groups.values()))
    if failures := stage.world.gather([reason for group in groups.values() for reason in group.failures.values()]):
        log.warning("%d responses could not be graded, and count as wrong. The first: %s", len(failures), failures[0])
    answered = []
    for index, group in groups.items():
        grades = [0.0 if at in group.failures else grade for at, grade in enumerate(group.rewards[grader.name])]
        answered.append((sweep.pairs[index], list(map(Outcome.of, group.rollouts, grades))))
    return answered


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
