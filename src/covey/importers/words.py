"""Splits a shell script into commands and words, which keep their quotes and variables."""

import re
from collections.abc import Iterator

from covey.errors import UserError

_CLOSERS = {"$(": ")", "${": "}", "(": ")", '"': '"', "`": "`", "'": "'"}
_HEREDOC = re.compile(r"<<-?[ \t]*\\?(['\"]?)([\w.!-]+)\1")
_REDIRECTION = re.compile(r"(\d*[<>]|&>)[<>]{0,2}(&[\d-]+|&)?[ \t]*")
_ARRAY = re.compile(r"\w+\+?=")
_BLANKS = re.compile(r"([ \t]|\\[ \t]*\n|\\\Z|#[^\n]*)*")


def split_commands(text: str) -> Iterator[list[str]]:
    """Comments, here-documents and redirections are left out."""
    words: list[str] = []
    heredocs: list[str] = []
    at = 0
    while (at := _end(_BLANKS, text, at)) < len(text):
        if not text.startswith("<<<", at) and (heredoc := _HEREDOC.match(text, at)):
            heredocs.append(heredoc[2])
            at = heredoc.end()
        elif redirection := _REDIRECTION.match(text, at):
            at = redirection.end() if redirection[2] not in (None, "&") else _end_of_word(text, redirection.end())
        elif text[at] in "\n;&|()":
            if words:
                yield words
            words, at = [], at + 1
            while heredocs and text[at - 1 : at] == "\n":
                last_line = re.compile(rf"^\t*{re.escape(heredocs.pop(0))}[ \t]*(\n|\Z)", re.MULTILINE).search(text, at)
                at = last_line.end() if last_line else len(text)
        else:
            start, at = at, _end_of_word(text, at)
            words.append(text[start:at])
    if words:
        yield words


def opener(text: str, at: int, quoted: bool = False) -> str | None:
    """The quote or substitution that begins at `at`. Inside double quotes, only substitutions begin."""
    kinds = ("$(", "${", "`") if quoted else ("$(", "${", "`", '"', "'")
    return next((kind for kind in kinds if text.startswith(kind, at)), None)


def end_of(text: str, at: int, kind: str) -> int:
    """Just past what closes the `kind` that opens at `at`."""
    start, at = at, at + len(kind)
    while at < len(text):
        if text[at] == _CLOSERS[kind]:
            return at + 1
        if kind == "'":
            at += 1
        elif text[at] == "\\":
            at += 2
        elif inner := opener(text, at, quoted=kind in '"`') or ("(" if text[at] == "(" and "(" in kind else None):
            at = end_of(text, at, inner)
        elif "(" in kind and text[at] == "#" and text[at - 1].isspace():
            at = _end(_BLANKS, text, at)
        else:
            at += 1
    line = text.count("\n", 0, start) + 1
    raise UserError(f"line {line}: this {kind} is never closed. Add the missing {_CLOSERS[kind]}.")


def _end_of_word(text: str, at: int) -> int:
    start = at
    while at < len(text):
        if text[at] == "\\":
            if re.match(r"\\([ \t]*\n\s|[ \t]*\n?\Z)", text[at : at + 80]):
                break
            at += 2
        elif kind := opener(text, at) or ("(" if text[at] == "(" and _ARRAY.fullmatch(text, start, at) else None):
            at = end_of(text, at, kind)
        elif text[at] in " \t\n;&|()<>":
            break
        else:
            at += 1
    return min(at, len(text))


def _end(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at
