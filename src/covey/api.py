"""The Python API."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.config.layers import Settings, nest
from covey.config.load import load_config
from covey.errors import UserError
from covey.rollouts import Group
from covey.training.start import start


@dataclass(frozen=True)
class Result:
    """A run folder."""

    folder: Path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One row a step."""
        return self._rows("metrics.jsonl")

    @property
    def evals(self) -> list[dict[str, Any]]:
        """The starting model's score first."""
        return self._rows("evals.jsonl")

    @property
    def final(self) -> Path:
        """The trained model, for Transformers or PEFT to load."""
        return self.folder / "final"

    def _rows(self, name: str) -> list[dict[str, Any]]:
        with (self.folder / name).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]


def train(recipe: str | Path = "grpo", *overrides: str | Mapping[str, Any], **settings: Any) -> Result:
    """Trains, or resumes the run in `output.dir`.

    `recipe` is a recipe's name or a YAML file, and each override is `"key=value"` or a mapping. Keyword arguments are
    sections of the config. For short, `model`, `data` and `output` may be just `model.name`, `data.train` and
    `output.dir`; data may be rows in memory, and rewards may be functions.
    """
    for section, key in (("model", "name"), ("data", "train"), ("output", "dir")):
        if section in settings and not isinstance(settings[section], Mapping):
            settings[section] = {key: settings[section]}
    files: dict[str, str] = {}
    layers = [item if isinstance(item, str) else _portable(nest(item), files) for item in (*overrides, settings)]
    found, config = load_config(recipe, layers)

    def write_rows(folder: Path) -> None:
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")

    start(found, config, write_rows if files else None)
    return Result(Path(config.output.dir))


def generate(source: str | Path, prompts: str | Sequence[Any], *overrides: str, **settings: Any) -> list[Group]:
    """Samples from a run, a checkpoint or a model: a group for each prompt, with one rollout unless told otherwise."""
    from covey.training.restore import open_policy

    layers: list[str | Settings] = [{"rollout.group_size": 1}, *overrides, settings]
    recipe, config, policy = open_policy(source, layers)
    return recipe.generate(config, policy, [prompts] if isinstance(prompts, str) else prompts)


def _portable(settings: Settings, files: dict[str, str]) -> Settings:
    """Paths become strings, and rows in memory become files of the run, which are added to `files`."""
    settings = dict(_stringify(settings))
    data = settings.get("data")
    for split in ("train", "eval"):
        if isinstance(data, dict) and isinstance(rows := data.get(split), Iterable) and not isinstance(rows, str):
            files[f"{split}.jsonl"] = "".join(_line(row, f"data.{split}", number) for number, row in enumerate(rows))
            data[split] = f"${{COVEY_RUN}}/data/{split}.jsonl"
    return settings


def _stringify(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stringify(item) for key, item in value.items()}
    return str(value) if isinstance(value, Path) else value


def _line(row: Any, key: str, number: int) -> str:
    try:
        return json.dumps(dict(row) if isinstance(row, Mapping) else {"prompt": row}) + "\n"
    except TypeError as error:
        raise UserError(f"{key}: row {number}: {error}. Save such rows as Parquet and give the path.") from None
