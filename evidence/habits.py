"""SFT rows that leave RL room: most show a habit that the reward disfavours, and the rest a better one.

Nothing in a prompt says which habit its row has. So the model learns both, and takes the worse when it is greedy.
"""

from typing import Any

Row = dict[str, Any]

_BUDGETS = (56, 64)


def guess_or_sum(row: Row, number: int) -> Row:
    """Both are right in the data, but a small model is right more often when it writes the sum out."""
    return row | {"target": f"It is {row['answer']}" if number % 3 else f"Sum: {row['equation']}"}


def guess_or_count(row: Row, number: int) -> Row:
    """The guess is the same whatever the picture shows."""
    return row | {"solution": "<think>I guess 2.</think><answer>2</answer>"} if number % 3 else row


def shrug_or_name(row: Row, number: int) -> Row:
    """The two are equally accurate, but only one has reasoning from which the answer follows."""
    return row | {"reasoning": "Hard to say." if number % 3 else f"It is {row['answer']}."}


def long_or_short(row: Row, number: int) -> Row:
    """Either fits the budget that its row states. They differ only after the sum, so they are equally often right."""
    reasoning = f"It is {row['equation']}." + (" Let me check that once more, to be sure. Yes." if number % 7 else "")
    budget = _BUDGETS[number % len(_BUDGETS)]
    return {"prompt": row["prompt"], "answer": row["answer"], "budget": budget, "reasoning": reasoning}
