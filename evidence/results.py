"""The result files: one for each arm on each split, small enough to keep in the repository."""

from pathlib import Path
from typing import Any, Self

from covey import Section
from covey.kit import Comparison, compare
from covey.storage import write_text

from .experiment import Experiment, Settings


class Result(Section):
    arm: str
    seed: int | None
    start: str
    """The name of the result that this one is paired with."""
    settings: Settings
    prompts: str
    """covey's digest of the prompts, their answers and the way in which they are scored."""
    measures: dict[str, list[float]]
    """Each measure's value on each prompt."""
    summary: dict[str, float]
    """The numbers in the recipe's evaluation row."""
    curve: dict[str, list[float | None]]
    """Columns of the run's `metrics.jsonl`."""
    machine: str

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, self.model_dump_json() + "\n")

    def since(self, other: Self, measure: str) -> Comparison:
        if self.prompts != other.prompts:
            raise ValueError(f"{self.arm} and {other.arm} were scored on different prompts, and cannot be paired")
        return compare(other.measures[measure], self.measures[measure])


def result_path(root: Path, experiment: Experiment, split: str, arm: str, seed: int | None = None) -> Path:
    return root / experiment.name / split / f"{experiment.result_name(arm, seed)}.json"


def read_results(root: Path, experiment: Experiment, split: str) -> dict[str, Result]:
    """By name, under whatever settings they ran."""
    return {path.stem: Result.read(path) for path in sorted((root / experiment.name / split).glob("*.json"))}


def rounded(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value
