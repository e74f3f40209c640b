"""Reads rows from files or the hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from covey.config.data import DataConfig
from covey.errors import UserError

Table = Sequence[dict[str, Any]]
"""Rows with `prompt` and `answer`, and the source's other columns."""

_PROMPTS = ("prompt", "question", "problem", "messages")
_ANSWERS = ("answer", "solution", "ground_truth")


def read_rows(source: str) -> Sequence[dict[str, Any]]:
    """The source's rows under their own column names."""
    path = Path(source)
    if path.suffix == ".jsonl":
        rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
    elif path.suffix == ".parquet":
        import pyarrow.parquet

        rows = pyarrow.parquet.read_table(path).to_pylist()
    else:
        import datasets

        name, _, split = source.partition("@")
        name, _, subset = name.partition(":")
        rows = datasets.load_dataset(name, subset or None, split=split or "train").to_list()
    if not rows:
        raise UserError(f"{source} has no rows.")
    return rows


def read_table(source: str, config: DataConfig) -> Table:
    rows = read_rows(source)
    prompt = config.prompt_key or next((key for key in _PROMPTS if key in rows[0]), None)
    answer = config.answer_key or next((key for key in _ANSWERS if key in rows[0]), None)
    if prompt not in rows[0]:
        raise UserError(f"{source} has no prompt column. Set data.prompt_key to one of: {', '.join(rows[0])}.")
    return [{**row, "prompt": row[prompt], "answer": row.get(answer or "")} for row in rows]
