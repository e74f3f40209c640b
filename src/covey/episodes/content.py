"""What a tool or `reset` returns, as text and pictures."""

from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from covey.episodes.calling import as_text
from covey.masking import mask_for_model


@dataclass(frozen=True)
class Content:
    parts: tuple[Any, ...]
    """Strings and PIL images."""

    @property
    def pictures(self) -> list[Any]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def text(self) -> str:
        return "".join(part if isinstance(part, str) else "[picture]" for part in self.parts)

    @property
    def message(self) -> str | list[dict[str, str]]:
        """As a chat template takes it."""
        if not self.pictures:
            return self.text
        return [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in self.parts]


def as_content(value: Any) -> Content:
    """A picture, a list with pictures, or TRL's list of typed parts. Anything else is shown as Python prints it.

    It is masked now: token ids cannot be masked afterwards, and a model that has read a key may repeat it.
    """
    items = list(value) if isinstance(value, list | tuple) else [value]
    typed = isinstance(value, list) and bool(items) and all(map(_is_part, items))
    if not (typed or any(isinstance(item, Image) for item in items)):
        return Content((mask_for_model(as_text(value)),))
    return Content(tuple(map(_part, items)))


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "image") and item["type"] in item


def _part(item: Any) -> Any:
    if _is_part(item):
        item = item["text"] if item["type"] == "text" else _picture(item["image"])
    return item if isinstance(item, Image) else mask_for_model(as_text(item))


def _picture(value: Any) -> Image:
    if not isinstance(value, Image):
        raise TypeError(f"a part of type image must hold a PIL image, and not {type(value).__name__}")
    return value
