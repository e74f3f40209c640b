"""A tool: the model writes `<calc>12 * 7</calc>` and reads the result.

covey train examples/calculator.yaml data.train=examples/problems.jsonl
"""

import operator
import re
from fractions import Fraction

_NUMBER = r"\s*(-?\d{1,20}(?:\.\d{1,20})?)\s*"
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(text: str) -> str | None:
    """Gets a turn's text. Returns what the model sees next, or None to end the episode."""
    calls = re.findall(r"<calc>(.*?)</calc>", text, re.DOTALL)
    if not calls:
        return None
    if not (parts := re.fullmatch(f"{_NUMBER}([-+*/]){_NUMBER}", calls[-1])):
        return "Give two numbers and one of + - * /."
    left, sign, right = Fraction(parts[1]), parts[2], Fraction(parts[3])
    return "That divides by zero." if sign == "/" and not right else str(_OPERATIONS[sign](left, right))
