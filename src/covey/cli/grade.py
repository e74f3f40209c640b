"""`covey grade`."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli.app import app
from covey.errors import UserError
from covey.report.console import console

_ROWS_AT_ONCE = 1024
_TABLES = (".csv", ".tsv", ".parquet", ".json")


@app.command()
def grade(
    file: Annotated[str, typer.Argument(metavar="FILE.jsonl", help="Rows with completion and answer; - for stdin.")],
    timeout: Annotated[float, typer.Option(min=0.01, max=86_400, help="Seconds that one row may take.")] = 5.0,
) -> None:
    """Grade maths answers. Prints JSON Lines with correct and extracted, one for each row."""
    import pickle

    from covey.rewards.base import Failure
    from covey.rewards.maths import grade_row
    from covey.rewards.pool import Workers

    pairs = [_pair(row, where) for where, row in _rows(file)]
    if not pairs:
        raise UserError(f"{file} has no rows. Each line needs a JSON object with completion and answer.")
    tally: Counter[str] = Counter()
    with closing(Workers(None, timeout)) as workers:
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            for result in workers.map(pickle.dumps(grade_row), pairs[start : start + _ROWS_AT_ONCE]):
                if isinstance(result, Failure):
                    result = {"correct": False, "extracted": None, "error": result.reason}
                tally[_verdict(result)] += 1
                print(json.dumps(result))
    console.print(f"Of {len(pairs):,}: " + ", ".join(f"{count:,} {name}" for name, count in tally.most_common()))


def _verdict(result: dict[str, Any]) -> str:
    if "error" in result:
        return "failed"
    if result["correct"] is None:
        return "without a gold answer"
    return "correct" if result["correct"] else "without a final answer" if result["extracted"] is None else "wrong"


def _rows(file: str) -> Iterator[tuple[str, Any]]:
    """JSON Lines are read here, which keeps each answer's JSON type and spares loading Arrow."""
    if Path(file).suffix.lower() in _TABLES and Path(file).is_file():
        from covey.data.table import read_rows

        yield from ((f"{file}, row {number}", row) for number, row in enumerate(read_rows(file), 1))
        return
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Give a JSON Lines file.") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"{file}, line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", "too large or too deeply nested")
                raise UserError(f"{file}, line {number}: this is not JSON ({problem}). Mend or remove it.") from None


def _pair(row: Any, where: str) -> tuple[str, Any]:
    fields = {key.lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    if missing := [key for key in ("completion", "answer") if key not in fields]:
        raise UserError(f"{where}: there is no '{missing[0]}'. Each row needs completion and answer.")
    completion = fields["completion"]
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        completion = completion[-1].get("content")
    if isinstance(completion, list | dict):
        raise UserError(f"{where}: the completion is not text. Give a string, or messages whose content is a string.")
    return "" if completion is None else str(completion), fields["answer"]
