"""The model card, `final/README.md`: what was trained, its scores and its config."""

import re
from pathlib import Path
from typing import Any

from covey.config.load import dump_config
from covey.config.schema import Config
from covey.config.text import dump_yaml, parse_yaml
from covey.report.records import read_rows
from covey.report.redaction import redact
from covey.report.trackers import run_name


def write_model_card(config: Config, final: Path) -> None:
    run = Path(config.output.dir)
    recipe = config.recipe.rpartition(":")[2]
    steps = len(read_rows(run / "metrics.jsonl"))
    settings = redact(parse_yaml(dump_config(config), "config"))
    del settings["output"]["dir"]
    sections = [
        f"---\n{dump_yaml(_metadata(config, final, recipe))}---",
        f"# {_text(run_name(config))}",
        f"{_text(config.model.name)}, trained for {steps:,} step{'s' * (steps != 1)} "
        f"with covey's {_text(recipe)} recipe.",
        "## Scores",
        _scores(read_rows(run / "evals.jsonl")),
        "## Config",
        _fenced(dump_yaml(settings)),
    ]
    (final / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8", errors="backslashreplace")


def _metadata(config: Config, final: Path, recipe: str) -> dict[str, Any]:
    """The Hub refuses a `base_model` that is a local path."""
    metadata: dict[str, Any] = {"tags": ["covey", recipe]}
    if not Path(config.model.name).exists():
        metadata["base_model"] = config.model.name
    for file, library in (("config.json", "transformers"), ("adapter_config.json", "peft")):
        if (final / file).exists():
            metadata["library_name"] = library
    return metadata


def _scores(evals: list[dict[str, Any]]) -> str:
    if not evals:
        return "The run had no held-out data, so the model has not been scored."
    # The last row of each stage; `start` is the model before training.
    lines = ["| Stage | Step | Score | 95% interval | Held-out prompts |", "|---|---|---|---|---|"]
    for row in {row["stage"]: row for row in evals}.values():
        score, low, high = (row.get(key) for key in ("score", "low", "high"))
        interval = "" if low is None or high is None else f"{low:.3f} to {high:.3f}"
        shown = "none" if score is None else f"{score:.3f}"
        lines.append(f"| {_text(row['stage'])} | {row['step']} | {shown} | {interval} | {row.get('n', '')} |")
    return "\n".join(lines)


def _text(text: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(text.split()))


def _fenced(yaml: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", yaml))])
    return f"{fence}yaml\n{yaml}{fence}"
