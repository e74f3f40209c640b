"""The rewards that `rewards` may name. They have TRL's signature, and their options are keyword-only."""

import re
from collections.abc import Callable
from typing import Any, Literal

from covey.rewards.choices import chosen_letter
from covey.rewards.extract import after_thinking, last_boxed, marked_answers, stated_answer
from covey.rewards.maths import gold_answer, grade

EXTRACTED = "extracted"
"""The note in which a reward leaves the answer that it found, or None for a format miss."""

Log = Callable[[str, list[Any]], None]
Style = Literal["think_answer", "think_boxed", "think", "answer", "boxed"]

_TAG = re.compile(r"(</?(?:think|answer)>)")


def text_of(completion: Any) -> str:
    """A completion is a string, or a list of messages if its prompt is."""
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


def math(completions: list[Any], answer: list[Any], log_extra: Log | None = None) -> list[float | None]:
    """1 if the final answer equals the gold one, however it is laid out."""
    grades = [grade(text_of(completion), gold) for completion, gold in zip(completions, answer, strict=True)]
    if log_extra:
        log_extra(EXTRACTED, [extracted for _, extracted in grades])
    return [None if gold_answer(gold) is None else float(g.correct) for g, gold in zip(grades, answer, strict=True)]


def choice(completions: list[Any], answer: list[Any], log_extra: Log | None = None) -> list[float | None]:
    """1 if the response settles on the gold letter, and on no other."""
    letters = [chosen_letter(text_of(completion)) for completion in completions]
    if log_extra:
        log_extra(EXTRACTED, list(letters))
    golds = [_gold_letter(gold) for gold in answer]
    return [None if gold is None else float(letter == gold) for letter, gold in zip(letters, golds, strict=True)]


def exact(
    completions: list[Any], answer: list[Any], log_extra: Log | None = None, *, ignore_case: bool = True
) -> list[float | None]:
    """1 if the final answer is the gold text, or one of a list of them."""

    def plain(text: str) -> str:
        text = " ".join(re.sub(r"^\\text\{(.*)\}$", r"\1", text.strip()).split()).removesuffix(".")
        text = re.sub(r"^\*\*(.+)\*\*$", r"\1", text)
        return text.casefold() if ignore_case else text

    found = [plain(_final_text(text_of(completion))) or None for completion in completions]
    if log_extra:
        log_extra(EXTRACTED, list(found))
    aliases = [gold if isinstance(gold, list) else [gold] for gold in answer]
    golds = [{plain(_final_text(str(a))) for a in names if gold_answer(a) is not None} for names in aliases]
    return [float(text in names) if names else None for text, names in zip(found, golds, strict=True)]


def format_(
    completions: list[Any],
    think_prefix: list[str] | None = None,
    *,
    style: Style = "think_answer",
    pattern: re.Pattern[str] | None = None,
) -> list[float]:
    """1 if the response is laid out in `style`, or matches `pattern` as a whole."""
    scores = []
    for completion, prefix in zip(completions, think_prefix or [""] * len(completions), strict=True):
        text = (prefix + text_of(completion)).strip()
        if pattern is not None:
            scores.append(float(bool(re.fullmatch(pattern.pattern, text, re.DOTALL))))
        else:
            scores.append(float(_follows(style, text, may_skip_thinking="</think>" in prefix)))
    return scores


def length(
    completion_ids: list[list[int]], max_new_tokens: list[int], *, target: int = 0, limit: int | None = None
) -> list[float]:
    """1 up to `target` tokens, then linear down to 0 at `limit`, which is the response's own limit if unset."""
    return [
        1.0 if len(ids) <= target else max(0.0, 1 - (len(ids) - target) / max(1, (limit or most) - target))
        for ids, most in zip(completion_ids, max_new_tokens, strict=True)
    ]


BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": math,
    "format": format_,
    "choice": choice,
    "exact": exact,
    "length": length,
}


def _gold_letter(answer: Any) -> str | None:
    if gold_answer(answer) is None:
        return None
    if (letter := chosen_letter(str(answer))) is None:
        raise ValueError(f"the gold answer {answer!r} is not a letter from A to J. Store letters, or use `exact`.")
    return letter


def _final_text(text: str) -> str:
    if (marked := marked_answers(text)) is not None:
        return ", ".join(dict.fromkeys(marked))
    visible = after_thinking(text)
    return stated_answer(visible, whole_line=True) or visible


def _follows(style: Style, text: str, may_skip_thinking: bool) -> bool:
    if style == "boxed":
        return last_boxed(after_thinking(text)) is not None
    parts = _TAG.split(text)
    tags, between = parts[1::2], [part.strip() for part in parts[::2]]
    if style == "answer":
        once = tags[-2:] == ["<answer>", "</answer>"] and tags.count("<answer>") == 1
        return once and bool(between[-2]) and not between[-1]
    if tags[:2] != ["<think>", "</think>"] or between[0] or not (between[1] or may_skip_thinking):
        return False
    if style == "think_answer":
        return tags[2:] == ["<answer>", "</answer>"] and [bool(part) for part in between[2:]] == [False, True, False]
    return len(tags) == 2 and bool(last_boxed(between[2]) if style == "think_boxed" else between[2])
