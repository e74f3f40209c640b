"""Trains and scores arms. Training never reads the test split, and scoring is a step of its own."""

import gc
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import covey

from .control import CONTROLS
from .data import prepare_data, split_path
from .experiment import CONTROL, START, Experiment, Settings
from .measures import MEASURED
from .results import Result, result_path, rounded

_CURVES = ("reward", "loss", "length", "signal", "insertions", "logprob_gap", "step_seconds")
_SAVING = {"output.save_minutes": 3, "output.keep": 1}


@dataclass(frozen=True)
class Runner:
    experiment: Experiment
    runs: Path
    results: Path

    def run(self, split: str, arm: str, seed: int | None = None) -> Result:
        """An arm that has a result is skipped, and one that was cut off resumes from its last checkpoint."""
        path = result_path(self.results, self.experiment, split, arm, seed)
        if path.exists():
            return Result.read(path)
        start = result_path(self.results, self.experiment, split, START, None)
        scored_here = self._folder(START) / f"scored-{split}-{start.stem}"
        if self.experiment.sft and start.exists() and not scored_here.exists():
            raise covey.UserError(
                f"The results in {start.parent} begin from an SFT run that {self.runs} does not hold, and another "
                "would round differently. Delete that folder of results, so that all arms share one start."
            )
        result = self._score(split, arm, seed, self.train(arm, seed))
        if arm == START and self.experiment.sft:
            scored_here.touch()
        result.write(path)
        return Result.read(path)

    def train(self, arm: str, seed: int | None = None) -> covey.Result | None:
        """None for a starting point that needs no SFT."""
        experiment = self.experiment
        if arm == START and experiment.sft is None:
            return None
        folder = self._folder(arm, seed)
        if not (folder / "final").exists():
            if arm != START:
                self.train(START)
            recipe = CONTROLS[experiment.recipe] if arm == CONTROL else experiment.recipe
            gc.collect()
            covey.train(recipe, self.filled(experiment.settings(arm, seed)), _SAVING, output=folder)
        return covey.Result(folder)

    def filled(self, settings: Settings) -> Settings:
        places = {"$DATA": self._data, "$START": self._folder(START) / "final"}

        def fill(value: Any) -> Any:
            head, slash, rest = value.partition("/") if isinstance(value, str) else ("", "", "")
            return f"{places[head]}{slash}{rest}" if head in places else value

        return {key: fill(value) for key, value in settings.items()}

    @property
    def _data(self) -> Path:
        return prepare_data(self.experiment, self.runs.absolute() / "data")

    def _folder(self, arm: str, seed: int | None = None) -> Path:
        return self.runs.absolute() / self.experiment.recipe / self.experiment.run_name(arm, seed)

    def _score(self, split: str, arm: str, seed: int | None, run: covey.Result | None) -> Result:
        experiment = self.experiment
        own = {"recipe": MEASURED[experiment.recipe], "data.eval": str(split_path(self._data, split))}
        layers = [experiment.scoring, own] if run else [self.filled(experiment.common), experiment.scoring, own]
        gc.collect()
        row = covey.evaluate(run or experiment.common["model.name"], *layers, compare=False)

        first, *further = (measure.name for measure in experiment.measures)
        values = row["by_prompt"]
        measures = {first: values["score"], **{name: values[name] for name in further}}
        steps = run.metrics if run else []
        columns = [key for key in _CURVES if any(key in step for step in steps)]
        return Result(
            arm=arm,
            seed=seed,
            start=experiment.result_name(START),
            settings=experiment.settings(arm, seed),
            prompts=row["set"],
            measures={name: list(map(rounded, own)) for name, own in measures.items()},
            summary={key: rounded(value) for key, value in row.items() if isinstance(value, int | float)},
            curve={key: [rounded(step.get(key)) for step in steps] for key in columns},
            machine=_machine(),
        )


def _machine() -> str:
    if torch.cuda.is_available():
        return str(torch.cuda.get_device_name())
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    threads = torch.get_num_threads()
    return f"{name[1] if name else platform.machine()}, {threads} thread{'s' * (threads > 1)}"
