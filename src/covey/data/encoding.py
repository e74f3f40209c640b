"""Opens a text file in whichever encoding it was saved."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

from covey.errors import UserError

log = logging.getLogger(__name__)

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_NOT_WESTERN = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]|[\udcc0-\udcff]{4}")
"""Bytes that Windows-1252 lacks, or more accented letters in a row than its languages have."""


def open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into a user's error."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path}: the text is damaged ({error}). Save it again as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}.") from None


def open_text(path: Path, encoding: str, errors: str = "strict") -> IO[str]:
    """Every kind of line end reads as a line feed."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors)


def find_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(256)
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    for name, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return name
    return _utf8_or_western(path, marked=head.startswith(codecs.BOM_UTF8))


def _utf8_or_western(path: Path, marked: bool) -> str:
    """Most bytes decode as Windows-1252, so it is believed only where they suggest no other encoding."""
    line, first_stray, strays, valid, western = 1, 0, 0, 0, not marked
    with open_text(path, "utf-8", "surrogateescape") as file:
        for text in iter(partial(file.read, 1 << 20), ""):
            if not text.isascii():
                count = len(_STRAY_BYTE.findall(text))
                strays += count
                valid += len(text) - len(text.encode("ascii", "ignore")) - count
                if count and (stray := _STRAY_BYTE.search(text)):
                    first_stray = first_stray or line + text.count("\n", 0, stray.start())
                    western = western and not _NOT_WESTERN.search(text)
            line += text.count("\n")
    if not strays:
        return "utf-8-sig"
    if not western or 10 * valid > strays:
        raise UserError(
            f"{path}, line {first_stray}: the file is not wholly UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        )
    log.warning("%s, line %d is not UTF-8, so the file is read as Windows-1252.", path, first_stray)
    return "cp1252"
