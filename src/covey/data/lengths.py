"""Finds over-long prompts without putting every row through the chat template."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from covey.data.columns import media_columns
from covey.data.rows import Record
from covey.data.values import is_blank, media_of, text_of

if TYPE_CHECKING:
    from covey.data.tasks import ChatTask, Progress

RESPONSE_ROOM = 64
"""Tokens of the context that are kept for a response by default, or an eighth of a very small context."""
_SLACK = 16
"""Tokens allowed for a turn's header, and for text that splits differently inside the template."""
_BATCH = 512


def prompt_limit(setting: int | None, context: int | None) -> int | None:
    if context is None:
        return setting
    return min(setting, context - 1) if setting else context - max(1, min(RESPONSE_ROOM, context // 8))


def find_overlong(task: ChatTask, limit: int, progress: Progress) -> Iterator[tuple[int, int]]:
    """The index and length of each prompt of more than `limit` tokens, in order.

    `task.length` has the last word, but is asked only where two cheap bounds fail: text has no more tokens than bytes,
    and the template adds about as many tokens to one row as to another with the same roles.
    """
    tokenizer = task.policy.tokenizer
    media = media_columns(list(task.table[0]), task.config) if task.table else []
    overheads: dict[tuple[str, ...], int] = {}
    rows = enumerate(task.table)
    while batch := list(islice(rows, _BATCH)):
        suspects, doubtful = [], []
        for index, row in batch:
            content = None if _has_media(row, media) else task.content(dict(row), progress)
            if (roles := _roles(content)) is None:
                suspects.append(index)
                continue
            text = text_of(content)
            if roles not in overheads:
                added = task.length(index) - _count(tokenizer, [text])[0]
                overheads[roles] = max(added, _SLACK * len(roles)) + _SLACK
            if len(text.encode()) > (room := limit - overheads[roles]):
                doubtful.append((index, text, room))
        counts = _count(tokenizer, [text for _, text, _ in doubtful])
        suspects += [index for (index, _, room), count in zip(doubtful, counts, strict=True) if count > room]
        yield from ((index, length) for index in sorted(suspects) if (length := task.length(index)) > limit)


def _has_media(row: Record, columns: list[str]) -> bool:
    return any(not is_blank(row.get(column)) for column in columns)


def _roles(content: Any) -> tuple[str, ...] | None:
    """None for a prompt that holds more than text, such as pictures or tool calls."""
    if isinstance(content, str):
        return ()
    if not content or media_of(content) or any(turn.keys() != {"role", "content"} for turn in content):
        return None
    return tuple(turn["role"] for turn in content)


def _count(tokenizer: Any, texts: list[str]) -> list[int]:
    if not texts:
        return []
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return [len(tokens) for tokens in encoded["input_ids"]]
