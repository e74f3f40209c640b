"""YAML that lost its indentation, as when it is pasted from a web page or into a table."""

import re
from collections.abc import Collection
from typing import Any

from covey.config.text import parse_yaml
from covey.errors import UserError

_SETTING = re.compile(r"([\w.]+):(?:\s+(.*))?")


def is_pasted(text: str) -> bool:
    """Whether it is a table, or has a heading directly followed by a setting that is not indented."""
    return bool(re.search(r"\A\s*\||^(data|worker|trainer):[ \t]*\n\w+:", text, re.MULTILINE))


def unflatten(text: str, names: Collection[str], sections: Collection[str]) -> dict[str, Any]:
    """Dotted names and their values. A key belongs to the innermost open section that is known to have it."""
    settings: dict[str, Any] = {}
    path: list[str] = []
    last = None
    for number, row in enumerate(text.splitlines(), 1):
        line = _content(row)
        if last and line.startswith("- "):
            settings[last] = [*(settings[last] or []), parse_yaml(line[2:], f"line {number}")]
        elif match := _SETTING.fullmatch(line):
            value = parse_yaml(match[2] or "", f"line {number}")
            homes = [".".join([*path[:depth], match[1]]) for depth in reversed(range(len(path) + 1))]
            if value is None and (section := next((home for home in homes if home in sections), None)):
                path, last = section.split("."), None
            else:
                last = next((home for home in homes if home in names and home not in settings), homes[0])
                last = match[1] if "." in match[1] else last
                settings[last] = value
        elif line and settings:
            raise UserError(f"line {number}: expected `name: value`, or a heading such as `data:`.")
    return settings


def _content(row: str) -> str:
    """A row may hold `name: value` in one cell, or the name and the value in two."""
    cells = [cell.strip() for cell in row.strip().strip("|").split("|")] if row.lstrip()[:1] == "|" else [row.strip()]
    first, *rest = [cell for cell in cells if cell] or [""]
    if first.startswith("#") or re.fullmatch(r"[-: ]*", first):
        return ""
    if rest and re.fullmatch(r"[\w.]+:?", first) and not rest[0].startswith("#"):
        return f"{first.rstrip(':')}: {rest[0]}"
    return first
