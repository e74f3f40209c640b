"""Where a picture or video is: a path, or bytes held in the data."""

import base64
import binascii
import hashlib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from PIL import Image

Kind = Literal["image", "video"]

PAYLOAD_KEYS = ("bytes", "path", "image", "video", "image_url", "video_url", "url")
"""Where Datasets, verl and chat APIs keep the file in a mapping."""


class Unreadable(Exception):
    """A row's media cannot be used. The message names the file; the task adds the row."""


@dataclass(frozen=True)
class MediaFile:
    kind: Kind
    content: Path | bytes

    @property
    def key(self) -> str:
        """The same for the same file."""
        return str(self.content) if isinstance(self.content, Path) else hashlib.blake2b(self.content).hexdigest()

    def __str__(self) -> str:
        return str(self.content) if isinstance(self.content, Path) else f"the {self.kind} held in the row"

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """Whatever a decoder raises inside becomes `Unreadable`: each has its own errors for a damaged file."""
        if isinstance(self.content, Path) and not os.path.isfile(self.content):  # noqa: PTH113 (pathlib may raise)
            raise Unreadable(f"there is no file {str(self)[:300]}")
        try:
            with self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content) as stream:
                yield stream
        except Unreadable:
            raise
        except Exception as error:
            raise Unreadable(f"{self} cannot be decoded ({getattr(error, 'strerror', None) or error})") from None


def payload(value: Any) -> Any:
    """The path or bytes inside a mapping, or None if it holds none."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in PAYLOAD_KEYS if value.get(key)), None)
    return value


def locate(kind: Kind, value: Any, roots: Sequence[Path]) -> MediaFile:
    """A relative path is sought under each of `roots`. Nothing is ever downloaded."""
    value = payload(value)
    if isinstance(value, Image.Image):
        stream = io.BytesIO()
        value.save(stream, "TIFF", exif=value.getexif())
        value = stream.getvalue()
    if isinstance(value, bytes | bytearray):
        return MediaFile(kind, bytes(value))
    if not isinstance(value, str | Path):
        raise Unreadable(f"its {kind} is {value!r:.80}, which is neither a path nor bytes")
    name = str(value).removeprefix("file://")
    if name.startswith("data:"):
        try:
            return MediaFile(kind, base64.b64decode(name.partition(",")[2]))
        except (binascii.Error, ValueError):
            raise Unreadable(f"its {kind} is a data URI that is not valid base64") from None
    if "://" in name:
        raise Unreadable(f"{name[:300]} is an address, and covey downloads no media: save it as a file")
    paths = [root / os.path.expanduser(name) for root in roots]  # noqa: PTH111 (pathlib raises for an unknown user)
    return MediaFile(kind, next(filter(os.path.isfile, paths), paths[0]))
