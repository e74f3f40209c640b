"""Decides whether two final answers are the same."""

import re
from collections.abc import Callable
from fractions import Fraction
from itertools import accumulate

from covey.rewards.choices import leading_choice
from covey.rewards.notation import has_variables, is_word, tidy
from covey.rewards.numerals import GROUPED, is_long_decimal, is_rounding, read_number
from covey.rewards.units import Unit, conversion, split_unit

_LONGEST = 1_000
"""A longer answer is compared as text alone."""
_DEEPEST = 8
_NAME = r"\\?[a-zA-Z]+(?:_\{?\w+\}?)?(?:\([a-z]\))?|\([a-z](?:, ?[a-z])+\)"
_NAMED = re.compile(rf"({_NAME}) ?(?:=|\\in\b) ?(.+)")
_CLOCK = re.compile(r"[012]?\d:[0-5]\d")
_EQUALS = re.compile(r"(?<![<>!])=")
_SEPARATOR = r"[,;]? ?\b(?:or|and)\b|;|,"
_BRACKETED = re.compile(r"(\\\{|\\langle|[{(\[])(.*?)(\\\}|\\rangle|[})\]])")
_BRACKET = r"(?P<open>[({\[]|\\langle|\\begin)|(?P<close>[)}\]]|\\rangle|\\end)"


def same_answer(prediction: str, gold: str) -> bool:
    if max(len(prediction), len(gold)) > _LONGEST:
        return prediction.split() == gold.split()
    return _same(tidy(prediction).replace("\n", " "), tidy(gold).replace("\n", " "), 0)


def _same(given: str, wanted: str, depth: int) -> bool:
    given, wanted = (text.strip().rstrip(".,;").strip() for text in (given, wanted))
    if not given or not wanted or depth > _DEEPEST:
        return False
    if _squeeze(given) == _squeeze(wanted):
        return True
    if re.fullmatch(r"[A-H]|\([A-Ha-h]\)", wanted):
        return leading_choice(given) == wanted.strip("()").upper()

    def same(a: str, b: str) -> bool:
        return _same(a, b, depth + 1)

    if (verdict := _same_amount(given, wanted, exact_only=True)) is not None:
        return verdict
    if (verdict := _same_collection(given, wanted, same)) is not None:
        return verdict
    if (sides := _without_working(given, wanted)) != (given, wanted):
        return same(*sides)
    return bool(_same_amount(given, wanted, exact_only=False))


def _squeeze(text: str) -> str:
    """Spaces mean nothing, except between digits, where `1 1/2` is not `11/2` and `1, 200` not `1,200`."""
    return re.sub(r"(\d,? (?=\d))| ", lambda match: match[1] or "", text).casefold()


def _same_amount(given: str, wanted: str, exact_only: bool) -> bool | None:
    """With `exact_only`, None unless both are plain numbers."""
    (a, unit_a), (b, unit_b) = split_unit(given), split_unit(wanted)
    x, y = read_number(a), read_number(b)
    if x is not None and y is not None:
        return any(x * f == y or is_rounding(a, y / f) or is_rounding(b, x * f) for f in _factors(unit_a, unit_b, x))
    if _CLOCK.fullmatch(a) and _CLOCK.fullmatch(b):
        return a.lstrip("0") == b.lstrip("0") and conversion(unit_a, unit_b) == 1
    if exact_only:
        return None
    # A parser would take a word for a product of its letters, and so accept any anagram.
    if any(is_word(word) for word in re.findall(r"(?<![\\a-zA-Z{])[a-zA-Z]+", f"{a} {b}")):
        return False

    from covey.rewards.symbolic import TRIGONOMETRY, approximate, same_formula

    if has_variables(a) or has_variables(b) or TRIGONOMETRY.search(a + b):
        return same_formula(given, wanted)
    for factor in _factors(unit_a, unit_b, x):
        if is_long_decimal(a) and (value := approximate(b)) is not None and is_rounding(a, value / factor):
            return True
        if is_long_decimal(b) and (value := approximate(a)) is not None and is_rounding(b, value * factor):
            return True
        left, right = (text if number is None else _latex(number) for text, number in ((a, x), (b, y)))
        if same_formula(left if factor == 1 else rf"{_latex(factor)} \cdot ({left})", right):
            return True
    return False


def _latex(number: Fraction) -> str:
    return str(number) if number.denominator == 1 else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"


def _factors(given: Unit, wanted: Unit, amount: Fraction | None) -> list[Fraction]:
    """The factors by which the predicted amount may be read. 35% is 0.35 or a bare 35, but 0.5% is never 0.5."""
    factor = conversion(given, wanted)
    if factor is None:
        return []
    if given.is_percent == wanted.is_percent:
        return [factor]
    share = factor / 100 if given.is_percent else factor * 100
    return [share] if amount is not None and abs(amount) < 1 else [share, factor]


def _without_working(given: str, wanted: str) -> tuple[str, str]:
    """Drops `x =`, or the steps of a calculation, where the other side has none."""
    if r"\approx" in given and r"\approx" not in wanted:
        exact, _, rounded = given.rpartition(r"\approx")
        return rounded if "." in wanted or not re.search(r"\d|\\", exact) else exact, wanted
    named, gold_named = _NAMED.fullmatch(given), _NAMED.fullmatch(wanted)
    if named and gold_named and _squeeze(named[1]) == _squeeze(gold_named[1]):
        return named[2], gold_named[2]
    if gold_named and not named and not re.search(r"[=<>]|\\[lg]e", given):
        return given, gold_named[2]
    if not gold_named and not _EQUALS.search(wanted):
        return _EQUALS.split(named[2] if named else given)[-1], wanted
    return given, wanted


def _same_collection(given: str, wanted: str, same: Callable[[str, str], bool]) -> bool | None:
    """Compares unions, sets, lists, tuples and intervals member by member. None if they are not both of that sort."""
    unions = [_split(text, r"\\cup|(?<=[)\]]) ?U ?(?=[(\[])") for text in (given, wanted)]
    if min(map(len, unions)) > 1:
        return _pair_off(unions[0], unions[1], same)
    (kind_a, a), (kind_b, b) = _members(given), _members(wanted)
    if kind_a is None and kind_b is None:
        return None
    if kind_a is None or kind_b is None:
        single, members = (given, b) if kind_a is None else (wanted, a)
        if len(members) == 1:
            return same(a[0], b[0])
        # An inequality or a named tuple may still equal an interval or a tuple.
        return None if re.search(r"[=<>]|\\(?:[lgn]e|in\b|cup|mathbb|begin)", single) else False
    # Bare values answer `x = 1, y = 2` in that order.
    names = sorted(len({match[1] for match in map(_NAMED.fullmatch, side) if match}) for side in (a, b))
    if {kind_a, kind_b} <= {"set", "list"} and not (names[0] == 0 and names[1] > 1):
        return _pair_off(a, b, same)
    fitting = kind_a == kind_b or {kind_a, kind_b} == {"list", "()"}
    return fitting and len(a) == len(b) and all(map(same, a, b))


def _members(text: str) -> tuple[str | None, list[str]]:
    """The kind is `set`, `list` (no brackets), the two brackets, or None for a single value."""
    kind, members = "list", _items(text)
    if len(members) == 1 and (match := _BRACKETED.fullmatch(text)) and _is_balanced(match[2]):
        inner = _items(match[2])
        if match[1] == r"\{" or (match[1] == "{" and len(inner) > 1):
            kind, members = "set", inner
        elif len(inner) > 1:
            return ("()" if match[1] == r"\langle" else match[1] + match[3]), inner
    signed = [
        option
        for member in members
        for option in ([member.replace(r"\pm", sign) for sign in "+-"] if member.count(r"\pm") == 1 else [member])
    ]
    return (None if kind == "list" and len(signed) == 1 else kind), signed


def _items(text: str) -> list[str]:
    """Where a space follows the commas of a list, a comma without one groups thousands."""
    if re.search(r", |;|\b(?:or|and)\b|=", text):
        text = re.sub(rf"(?<![\d,.]){GROUPED}(?!\d)", lambda match: match[0].replace(",", ""), text)
    return _split(text, _SEPARATOR)


def _split(text: str, separator: str) -> list[str]:
    """Splits outside all brackets."""
    parts, start, depth = [], 0, 0
    for match in re.finditer(rf"{_BRACKET}|{separator}", text):
        depth += bool(match["open"]) - bool(match["close"])
        if not match.lastgroup and depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def _pair_off(given: list[str], wanted: list[str], same: Callable[[str, str], bool]) -> bool:
    if len(given) != len(wanted):
        return False
    left = list(wanted)
    for member in given:
        partner = member if member in left else next((other for other in left if same(member, other)), None)
        if partner is None:
            return False
        left.remove(partner)
    return True


def _is_balanced(text: str) -> bool:
    """False for the inside of `(1, 2) + (3, 4)`, whose outer brackets are no pair."""
    steps = (1 if match["open"] else -1 for match in re.finditer(_BRACKET, text))
    return min(accumulate(steps), default=0) >= 0
