"""Reads JSON Lines and JSON, one row at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from covey.data import limits
from covey.data.columns import PROMPT_NAMES, fold
from covey.data.rows import Record
from covey.data.spool import Parsed
from covey.errors import UserError

_CHUNK = 1 << 20
_CONTENT = re.compile(r"[^\s,\ufeff]")
"""Between rows, commas and the byte-order marks of joined files count as blank."""
_DECODER = json.JSONDecoder()


def parse_json(file: IO[str], name: str, document: bool) -> Iterator[Parsed]:
    """Objects in a row or in one array. In a `document`, a lone object may instead hold the rows or their columns."""
    scanner = _Scanner(file, name)
    in_array = scanner.take("[")
    first = True
    while scanner.peek() and not (in_array and scanner.peek() == "]"):
        line, row, text = scanner.read_object()
        if document and first and not in_array and not scanner.peek() and (inner := _unwrap(row, name)) is not None:
            yield from (Parsed(0, item, json.dumps(item)) for item in inner)
            return
        first = False
        yield Parsed(line, row, text)
    if in_array and not scanner.take("]"):
        raise UserError(f"{scanner.place}: the file ends before its closing ]. It was cut short; save it again.")
    if scanner.peek():
        raise UserError(f'{scanner.place}: more follows the list of rows. Write each row as {{"prompt": ...}}.')


class _Scanner:
    """A window on the text, which grows only as far as one row needs."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._extend():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def read_object(self) -> tuple[int, Record, str]:
        if self._text[self._at] != "{":
            start = self._text[self._at : self._at + 30].partition("\n")[0]
            raise UserError(
                f'{self.place}: a row must be a JSON object such as {{"prompt": ...}}, but this begins {start!r}. '
                "Mend or remove it."
            )
        row, end = self._decode()
        line, text = self._line, self._text[self._at : end]
        if len(text) > limits.MAX_ROW_CHARACTERS:
            raise limits.too_large(self.place)
        if text.count("{") + text.count("[") > limits.MAX_DEPTH and _is_too_deep(row):
            raise limits.too_deep(self.place)
        self._advance(end)
        return line, row, text

    def _decode(self) -> tuple[Record, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # The window may end inside a string, or inside a short token such as -Infinity or an escape.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut and len(self._text) - self._at > limits.MAX_ROW_CHARACTERS:
                    raise limits.too_large(self.place) from None
                if not (cut and self._extend()):
                    raise UserError(f"{self.place}: {self._explain(error)}") from None
            except RecursionError:
                raise limits.too_deep(self.place) from None
            except ValueError:
                raise UserError(f"{self.place}: a number has too many digits. Put it in quotes.") from None

    def _explain(self, error: json.JSONDecodeError) -> str:
        later = self._text.count("\n", self._at, error.pos)
        spot = f"line {self._line + later}" if later else f"character {error.pos - self._at + 1}"
        mend = "Write each backslash twice." if "escape" in error.msg else "Mend or remove it."
        return f"this row is not valid JSON ({error.msg.removesuffix(' at')} at {spot}). {mend}"

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        """Doubles what is left of the window, so that a long row is parsed only a few times."""
        left = len(self._text) - self._at
        if more := self._file.read(max(_CHUNK, min(left, limits.MAX_ROW_CHARACTERS + 1 - left))):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _is_too_deep(row: Record) -> bool:
    level: list[Any] = [row]
    for _ in range(limits.MAX_DEPTH):
        values = (value for item in level for value in (item.values() if isinstance(item, dict) else item))
        level = [value for value in values if isinstance(value, dict | list)]
    return bool(level)


def _unwrap(whole: Record, name: str) -> list[Record] | None:
    """The rows of `{"data": [row, ...]}`, or of columns as pandas and Datasets write them. None if it is one row."""
    if any(fold(key) in PROMPT_NAMES and isinstance(value, str) for key, value in whole.items()):
        return None
    tables = [key for key, value in whole.items() if _is_table(value)]
    if len(tables) > 1:
        raise UserError(f"{name} holds several lists of rows: {', '.join(tables)}. Save each as a file of its own.")
    if tables:
        return list(whole[tables[0]])
    columns = [_as_column(value) for value in whole.values()]
    if not all(columns) or len({len(column) for column in columns}) != 1:
        return None
    return [dict(zip(whole, values, strict=True)) for values in zip(*columns, strict=True)]


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) and not _is_turn(v) for v in value)


def _is_turn(item: Record) -> bool:
    return {"role", "content"} <= item.keys() or {"from", "value"} <= item.keys() or {"type", "text"} == item.keys()


def _as_column(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values()) if all(key.isdecimal() for key in value) else []
    return value if isinstance(value, list) and not any(isinstance(item, dict) for item in value) else []
