"""Each recipe as it is, but with an evaluation that keeps every prompt's measures, so that two runs can be paired."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from covey import Group, Prompt, Recipe, Stage, Task
from covey.kit import RolloutConfig, Sampler, answer_block
from covey.recipes.budget import Budget
from covey.recipes.care import Care
from covey.recipes.grpo import Grpo
from covey.recipes.maxact import Maxact
from covey.recipes.memgen import Memgen
from covey.recipes.vision_r1 import VisionR1

from .scenes import COLOURS


def insertions(group: Group) -> float:
    return float(group.rollouts[0].notes["insertions"])


def agreement(group: Group) -> float:
    """Whether the last colour that the reasoning names is the answer, right or wrong."""
    text = group.rollouts[0].text
    reasoning, closed, rest = text.partition("</think>")
    named = [word for word in re.findall(r"[a-z]+", reasoning.lower()) if word in COLOURS]
    return float(bool(closed and named) and (answer_block(rest) or "").strip().lower() == named[-1])


@dataclass
class _Watched:
    """A sampler that measures each group as it passes. The groups themselves may hold pixels, and are not kept."""

    sampler: Sampler
    measures: dict[str, Callable[[Group], float]]
    values: dict[str, list[float]] = field(default_factory=dict)

    def sample(self, prompts: Sequence[Prompt], settings: RolloutConfig, seed: int = 0) -> list[Group]:
        groups = self.sampler.sample(prompts, settings, seed)
        for name, measure in self.measures.items():
            self.values.setdefault(name, []).extend(map(measure, groups))
        return groups


class Measuring(Recipe[Any]):
    further: ClassVar[dict[str, Callable[[Group], float]]] = {}

    def evaluate(self, stage: Stage[Any], task: Task) -> dict[str, Any]:
        watched = _Watched(stage.sampler, self.further)
        row = super().evaluate(replace(stage, sampler=watched), task)
        return row | {"by_prompt": {"score": row["scores"], **watched.values}}


class MeasuredGrpo(Measuring, Grpo): ...


class MeasuredVisionR1(Measuring, VisionR1): ...


class MeasuredCare(Measuring, Care):
    further = {"agreement": agreement}


class MeasuredBudget(Measuring, Budget): ...


class MeasuredMemgen(Measuring, Memgen):
    further = {"insertions": insertions}


class MeasuredMaxact(Measuring, Maxact): ...


MEASURED: dict[str, type[Recipe[Any]]] = {
    "grpo": MeasuredGrpo,
    "vision-r1": MeasuredVisionR1,
    "care": MeasuredCare,
    "budget": MeasuredBudget,
    "memgen": MeasuredMemgen,
    "maxact": MeasuredMaxact,
}
