"""What a file in `experiments/` says, and the settings of each run that follows from it."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from covey import Section

Settings = dict[str, Any]
"""covey's, by dotted key. `$DATA` stands for the folder of the data, and `$START` for the SFT run's `final/`."""

START, RL, CONTROL = "start", "rl", "control"
SEEDS = (0, 1)
_ORDER = ("grpo", "vision-r1", "care", "budget", "memgen-weaver", "memgen-trigger", "maxact")


class Data(Section):
    kind: Literal["problems", "guesses", "traces", "dots", "rolling", "directions"]
    sizes: dict[Literal["warm", "train", "tune", "test"], int]


class Measure(Section):
    name: str
    goal: Literal["rise", "fall", "hold"] = "rise"
    margin: float = 0.0
    """To hold, a measure's interval must exclude a loss of this much."""


class Experiment(Section):
    name: str
    recipe: str
    about: str
    """The task and the measure, for the page."""
    data: Data
    measures: list[Measure]
    """The first is the recipe's own score."""
    common: Settings
    sft: Settings | None = None
    """Makes the starting point. Unset: RL starts from `model.name`."""
    rl: Settings
    rivals: dict[str, Settings] = {}
    """Further arms, each with the settings in which it differs from RL."""
    scoring: Settings

    @property
    def arms(self) -> list[str]:
        return [RL, CONTROL, *self.rivals]

    def changed(self, changes: Settings) -> Self:
        return self.model_copy(update={"rl": self.rl | changes})

    def settings(self, arm: str, seed: int | None) -> Settings:
        if arm == START:
            return self.common | ({"train.method": "sft"} | self.sft if self.sft else {})
        return self.common | self.rl | self.rivals.get(arm, {}) | {"train.seed": seed}

    def run_name(self, arm: str, seed: int | None = None) -> str:
        """It follows from all that decides the weights, so equal runs are shared and a changed one is run anew."""
        if arm == START:
            return f"{START}-{digest(self.recipe, self.data.model_dump(), self.settings(START, None))}"
        return f"{arm}-seed{seed}-{digest(self.run_name(START), self.settings(arm, seed))}"

    def result_name(self, arm: str, seed: int | None = None) -> str:
        return f"{self.run_name(arm, seed)}-{digest(self.scoring, [measure.name for measure in self.measures])}"


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def read_experiments() -> dict[str, Experiment]:
    folder = Path(__file__).with_name("experiments")
    texts = {name: (folder / f"{name}.yaml").read_text(encoding="utf-8") for name in _ORDER}
    return {name: Experiment(name=name, **yaml.safe_load(text)) for name, text in texts.items()}
