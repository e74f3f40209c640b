"""Keeps the values of a config's `${NAME}` variables out of text that is shown or stored."""

import json
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from covey.errors import RunError

_NAMES = "COVEY_MASKED"
"""The variables' names are listed in the environment, so that ranks and reward workers mask them too."""
_KEYS = "COVEY_MASKED_KEYS"
"""Those of them that a setting uses as a credential."""
_LONG = 8
_CREDENTIAL = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS)_KEY)$", re.IGNORECASE)
_PLAIN = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?|true|false", re.IGNORECASE)
_SUGGESTS_KEY = re.compile(
    r"key|token|secret|pass|pwd?(?![a-z])|credential|auth(?!ors?(?![a-z]))|cookie", re.IGNORECASE
)
_COLUMN_KEY = re.compile(r"(prompt|answer|image)_key$", re.IGNORECASE)
_LONGEST_WORD = 20


def remember(name: str, setting: str = "") -> None:
    """From now on `mask` hides this variable's value, here and in the processes that this one starts."""
    for listing in (_NAMES, _KEYS) if _suggests_key(setting.rpartition(".")[2]) else (_NAMES,):
        if name not in (names := _listed(listing)):
            os.environ[listing] = " ".join([*names, name])


def credentials(shortest: int = 16) -> dict[str, str]:
    """The environment's variables whose names say that they are keys. A user's code may read them without a setting."""
    return {name: value for name, value in os.environ.items() if _CREDENTIAL.search(name) and len(value) >= shortest}


def is_plain(text: str) -> bool:
    """Whether it is a truth value, or a number too short to be a key."""
    return bool(_PLAIN.fullmatch(text)) and not re.search(rf"(?<![\d.])\d{{{_LONG}}}", text)


def mask(value: Any) -> Any:
    """A text, or the texts in nested lists and mappings, with `${NAME}` wherever a variable's value stood.

    Mask a text before cutting it short: half a value is not recognised.
    """
    return _mask(value, _listed(_NAMES))


def mask_for_model(value: Any) -> Any:
    """`mask`, for what the model reads. It leaves ordinary words, since hiding `geometry` would change the task.

    A word is hidden all the same if the name of its variable, or of a setting that uses it, suggests a credential.
    """
    keys = _listed(_KEYS)
    names = [n for n in _listed(_NAMES) if n in keys or _suggests_key(n) or not _is_prose(os.environ.get(n, ""))]
    return _mask(value, names)


def _listed(listing: str) -> list[str]:
    return os.environ.get(listing, "").split()


def _suggests_key(name: str) -> bool:
    return bool(_SUGGESTS_KEY.search(_COLUMN_KEY.sub("", name)))


def _is_prose(text: str) -> bool:
    return all(word.isalpha() and len(word) <= _LONGEST_WORD and word[1:] == word[1:].lower() for word in text.split())


def _mask(value: Any, variables: list[str]) -> Any:
    if isinstance(value, dict):
        return {_mask(key, variables): _mask(item, variables) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mask(item, variables) for item in value)
    if not isinstance(value, str):
        return value
    pattern, names = _spellings(tuple((name, os.environ.get(name, "")) for name in variables))
    return pattern.sub(lambda match: f"${{{names[match[0]]}}}" if match[0] in names else match[0], value)


@contextmanager
def masking_errors() -> Iterator[None]:
    """An exception that leaves shows no value, nor do its causes. It keeps its type if its message can be rewritten.

    Every command runs inside this, so from here on the environment's `credentials` are hidden too.
    """
    for name in credentials():
        remember(name)
    try:
        yield
    except BaseException as error:
        _mask_chain(error, set())
        lines = traceback.format_exception(error)
        # A variable such as `HOME` is part of the source files' paths, which is no reason to replace an exception.
        if all(line == mask(line) for line in lines if not line.startswith('  File "')):
            raise
        raise RunError(mask("".join(lines))) from None


def _mask_chain(error: BaseException | None, seen: set[int]) -> None:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = mask(error.args)
        for name in ("__notes__", "filename", "strerror") if isinstance(error, OSError) else ("__notes__",):
            if text := getattr(error, name, None):
                setattr(error, name, mask(text))
        _mask_chain(error.__cause__, seen)
        _mask_chain(error.__context__, seen)


@lru_cache(maxsize=2)
def _spellings(variables: tuple[tuple[str, str], ...]) -> tuple[re.Pattern[str], dict[str, str]]:
    """A pattern for every form in which a value is commonly printed, and each form's variable."""
    names = {
        form: name
        for name, value in variables
        for part in _parts(value.strip())
        if _could_be_secret(part)
        for form in (
            *(part, unquote(part), quote(part), quote(part, safe=""), quote_plus(part)),
            *(repr(part)[1:-1], repr(f'"{part}')[2:-1], json.dumps(part)[1:-1], repr(os.fsencode(part))[2:-1]),
        )
    }
    forms = [
        re.escape(form) if len(form) >= _LONG else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        for form in sorted(names, key=len, reverse=True)
    ]
    # References come first and stay as they are, so that masking twice changes nothing.
    return re.compile("|".join([r"\$\{\w+\}", *forms])), names


def _parts(value: str) -> list[str]:
    """HTTP clients print an address in pieces, so its password, query values and key-like segments count too."""
    if "://" not in value:
        return [value]
    given = re.findall(r"://[^/@:]*:([^/@]+)@", value) + re.findall(r"[?&][^=&]*=([^&#]+)", value)
    return [value, *given, *re.findall(r"/([\w-]{16,})(?=[/?@]|$)", value)]


def _could_be_secret(text: str) -> bool:
    """Hiding `4`, `true` or `train` would garble every message."""
    return not is_plain(text) and len(text) >= (_LONG if text.isalpha() else 6)
