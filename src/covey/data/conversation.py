"""Puts a row's pictures and videos at their places in its messages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from covey.data.media_files import Kind, Unreadable, payload
from covey.rollouts import Messages

_KINDS: dict[str, Kind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    """Every content is a list of parts. A media part is only a mark, `{"type": kind}`."""
    media: list[tuple[Kind, Any]]
    """What each mark stands for, in order, as the data gives it."""

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind, _ in self.media]

    def as_text(self) -> Messages:
        """Messages whose contents are strings, with `<image>` and `<video>` for the marks."""
        return [
            {**message, "content": "".join(part.get("text", f"<{part['type']}>") for part in message["content"])}
            for message in self.messages
        ]


def arrange(content: str | Messages, columns: Mapping[Kind, list[Any]]) -> Conversation:
    """`columns` fill the marks in `content`: empty media parts, or `<image>` and `<video>` in its text.

    Where it has no marks of a kind, those media open the first user message, in the order of `columns`.
    """
    given: Messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    kinds = [kind for kind, values in columns.items() if values]
    messages = [{**message, "content": _parts(message.get("content"), kinds)} for message in given]
    opening = next((message for message in messages if message["role"] == "user"), messages[0])
    for kind in reversed(kinds):
        if not _marks(messages, kind):
            opening["content"][:0] = [{"type": kind} for _ in columns[kind]]
    for kind, values in columns.items():
        marks = _marks(messages, kind)
        if len(marks) != len(values):
            raise Unreadable(f"its prompt has {len(marks)} {kind} marks, but the row has {len(values)} {kind} files")
        for mark, value in zip(marks, values, strict=True):
            mark["file"] = value
    parts = [part for message in messages for part in message["content"] if "file" in part]
    return Conversation(messages, [(part["type"], part.pop("file")) for part in parts])


def with_request(content: str | Messages, request: str | None) -> str | Messages:
    """`request` on a line of its own, after the text of the last user message."""
    if not request:
        return content
    if isinstance(content, str):
        return f"{content}\n{request}"
    last = max((place for place, message in enumerate(content) if message["role"] == "user"), default=0)
    said = content[last].get("content") or ""
    longer = f"{said}\n{request}" if isinstance(said, str) else [*said, {"type": "text", "text": f"\n{request}"}]
    return [*content[:last], {**content[last], "content": longer}, *content[last + 1 :]]


def _marks(messages: Messages, kind: Kind) -> list[dict[str, Any]]:
    return [part for message in messages for part in message["content"] if part == {"type": kind}]


def _parts(content: Any, marked: list[Kind]) -> list[dict[str, Any]]:
    """`<video>` is a mark only in a row that has videos. Elsewhere it may well be HTML."""
    parts: list[dict[str, Any]] = []
    for part in content if isinstance(content, list) else [content or ""]:
        if isinstance(part, Mapping) and part.get("type") in _KINDS:
            file = payload(part)
            parts.append({"type": _KINDS[part["type"]]} | ({} if file is None else {"file": file}))
            continue
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise Unreadable(f"its prompt has a part that is not text, an image or a video: {part!r:.80}")
        pieces = re.split(f"<({'|'.join(marked)})>", text) if marked else [text]
        parts += [{"type": p} if at % 2 else {"type": "text", "text": p} for at, p in enumerate(pieces) if p]
    return parts or [{"type": "text", "text": ""}]
