"""The accuracy reward. It compares the two answers, and never the reasoning around them."""

from typing import Any

from covey.rewards.built_in import EXTRACTED, Log, text_of
from covey.rewards.extract import answer_block
from covey.rewards.maths import equivalent, final_answer


def accuracy(completions: list[Any], answer: list[Any], log_extra: Log | None = None) -> list[float | None]:
    """A gold answer is bare, or a worked solution with an answer block. A list gives alternatives."""
    texts = [text_of(completion) for completion in completions]
    found = [answer_block(text) or final_answer(text) for text in texts]
    if log_extra:
        log_extra(EXTRACTED, list(found))
    scores: list[float | None] = []
    for text, said, gold in zip(texts, found, answer, strict=True):
        golds = [answer_block(str(one)) or str(one).strip() for one in (gold if isinstance(gold, list) else [gold])]
        right = any(one in (said, text.strip()) or (said is not None and equivalent(said, one)) for one in golds)
        scores.append(None if gold is None else float(right))
    return scores
