"""Lays settings over one another: presets, then the user's file, then overrides."""

import os
import re
from collections.abc import Mapping
from typing import Any

from covey.errors import UserError

Settings = dict[str, Any]

_VARIABLE = re.compile(r"(\$?)\$\{([A-Za-z_]\w*)\}")
_RIVALS = {"steps": "epochs", "epochs": "steps"}


class UnsetVariable(UserError):
    def __init__(self, key: str, name: str) -> None:
        super().__init__(f"{key}: the environment variable {name} is not set. Export it, or override {key}.")
        self.key, self.name = key, name


def nest(settings: Mapping[Any, Any]) -> Settings:
    """Turns dotted keys into nested mappings. Lists are left as they are."""
    nested: Settings = {}
    for key, value in settings.items():
        first, *rest = str(key).split(".", 1)
        if rest:
            value = {rest[0]: value}
        # The keys of `rewards` are names, such as `file.py:function`.
        if isinstance(value, Mapping) and (rest or first != "rewards"):
            value = nest(value)
        nested = _combine(nested, {first: value})
    return nested


def merge(lower: Settings, upper: Settings) -> Settings:
    """`upper` over `lower`. A run length in `upper` replaces one in the other unit."""
    if isinstance(train := upper.get("train"), dict):
        cleared = {rival: None for key, rival in _RIVALS.items() if train.get(key) is not None}
        lower = _combine(lower, {"train": cleared})
    return _combine(lower, upper)


def overlay(lower: Settings, upper: Settings) -> Settings:
    """Like `merge`, and a top-level key of `upper` also replaces what `lower` set for single stages."""
    below, above = lower.get("stages"), upper.get("stages", {})
    if not isinstance(below, dict) or not isinstance(above, dict):
        return merge(lower, upper)
    stages = {name: _without(stage, upper) for name, stage in below.items()}
    for name, stage in above.items():
        both = isinstance(stage, dict) and isinstance(stages.get(name), dict)
        stages[name] = merge(stages[name], stage) if both else stage
    return {**merge(lower, upper), "stages": stages}


def expand(value: Any, known: Mapping[str, str], key: str = "") -> Any:
    """Replaces `${NAME}` in every string, from `known` or else the environment. `$${NAME}` is the literal text."""
    if isinstance(value, dict):
        return {name: expand(item, known, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [expand(item, known, key) for item in value]
    if not isinstance(value, str):
        return value

    def look_up(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return match[0][1:]
        if name not in known and name not in os.environ:
            raise UnsetVariable(key, name)
        return known[name] if name in known else os.environ[name]

    return _VARIABLE.sub(look_up, value)


def escape(value: Any) -> Any:
    """The inverse of `expand`: protects text that looks like a variable."""
    if isinstance(value, dict):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return _VARIABLE.sub(lambda match: f"{match[1]}$${{{match[2]}}}", value) if isinstance(value, str) else value


def _combine(lower: Settings, upper: Settings) -> Settings:
    combined = dict(lower)
    for key, value in upper.items():
        both = isinstance(value, dict) and isinstance(combined.get(key), dict) and key != "rewards"
        combined[key] = _combine(combined[key], value) if both else value
    return combined


def _without(settings: Any, replaced: Settings) -> Any:
    if not isinstance(settings, dict):
        return settings
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict) and isinstance(replaced.get(key), dict):
            kept[key] = _without(value, replaced[key])
        elif key not in replaced and replaced.get(_RIVALS.get(key, "")) is None:
            kept[key] = value
    return kept
