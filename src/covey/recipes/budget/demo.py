"""The demo's data: word problems, worked at more length the larger the budget."""

from pathlib import Path
from typing import Any

from covey.kit import word_problems, write_rows

BUDGETS = (48, 64, 80)
_VERBS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}
_INVERSES = {"+": "-", "-": "+", "*": "/", "/": "*"}


def write_demo_data(folder: Path) -> None:
    train, held_out = word_problems(train=900, held_out=200)
    traces, problems = train[:600], train[600:]
    write_rows(folder / "traces.jsonl", [worked(row, number % len(BUDGETS)) for number, row in enumerate(traces)])
    write_rows(folder / "train.jsonl", problems)
    write_rows(folder / "eval.jsonl", held_out)


def worked(row: dict[str, Any], detail: int) -> dict[str, Any]:
    """The trace opens by restating its budget, which lets a small model learn the link from a few hundred rows."""
    first, sign, second, _, answer = row["equation"].split()
    reasoning = [
        row["equation"],
        f"I need to {_VERBS[sign]}: {row['equation']}. So the answer is {answer}.",
        f"Step by step, I need to {_VERBS[sign]}: {row['equation']}. Check: {answer} {_INVERSES[sign]} {second} = "
        f"{first}. So the answer is {answer}.",
    ][detail]
    budget = BUDGETS[detail]
    return {"prompt": row["prompt"], "answer": answer, "budget": budget, "reasoning": f"{budget} tokens. {reasoning}"}
