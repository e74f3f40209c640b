"""The control: each recipe as it is, but with a group's rewards dealt out at random among its rollouts.

Sampling, the optimiser and the sizes of the advantages are those of RL. Only the link from a rollout to its reward is
cut. The logs keep the true rewards.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from covey import Parts, Recipe, Stage
from covey.kit import derive_seed
from covey.recipes.budget import Budget
from covey.recipes.care import Care
from covey.recipes.grpo import Grpo
from covey.recipes.maxact import Maxact
from covey.recipes.memgen import Memgen
from covey.recipes.vision_r1 import VisionR1


class ShuffledAdvantage:
    """Its draws follow from the seed and the step, so a resumed run shuffles as an unbroken one does."""

    def __init__(self, advantage: Callable[[Sequence[float]], list[float]], stage: Stage[Any]) -> None:
        self._advantage, self._stage = advantage, stage
        self._step: int | None = None
        self._random = random.Random()

    def __call__(self, rewards: Sequence[float]) -> list[float]:
        stage = self._stage
        if self._step != stage.step:
            self._step = stage.step
            self._random.seed(derive_seed(stage.config.train.seed, "control", stage.step, stage.world.rank))
        return self._advantage(self._random.sample(list(rewards), len(rewards)))


class Shuffling(Recipe[Any]):
    def assemble(self, stage: Stage[Any]) -> Parts:
        parts = super().assemble(stage)
        parts.objective = replace(parts.objective, advantage=ShuffledAdvantage(parts.objective.advantage, stage))
        return parts


class ShuffledGrpo(Shuffling, Grpo): ...


class ShuffledVisionR1(Shuffling, VisionR1): ...


class ShuffledCare(Shuffling, Care): ...


class ShuffledBudget(Shuffling, Budget): ...


class ShuffledMemgen(Shuffling, Memgen): ...


class ShuffledMaxact(Shuffling, Maxact): ...


CONTROLS: dict[str, type[Recipe[Any]]] = {
    "grpo": ShuffledGrpo,
    "vision-r1": ShuffledVisionR1,
    "care": ShuffledCare,
    "budget": ShuffledBudget,
    "memgen": ShuffledMemgen,
    "maxact": ShuffledMaxact,
}
