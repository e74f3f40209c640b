"""Lays settings over one another: presets, then the user's file, then overrides."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from covey.errors import UserError
from covey.masking import remember

Settings = dict[str, Any]

VARIABLE = re.compile(r"(\$?)\$\{([A-Za-z_]\w*)\}")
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


def map_texts(value: Any, change: Callable[[str, str], Any], key: str = "") -> Any:
    """A copy with `change(text, dotted key)` in place of each string."""
    if isinstance(value, dict):
        return {name: map_texts(item, change, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(item, change, key) for item in value]
    return change(value, key) if isinstance(value, str) else value


def expand(value: Any, key: str = "", needed: Callable[[str], bool] = lambda key: True) -> Any:
    """Replaces `${NAME}` in every string from the environment. `$${NAME}` is the literal text.

    An unset variable is refused, or left as it is in a setting that is not `needed`.
    """

    def look_up(match: re.Match[str], key: str) -> str:
        escaped, name = match.groups()
        if escaped:
            return match[0][1:]
        if name not in os.environ and needed(key):
            raise UnsetVariable(key, name)
        remember(name, key)
        return os.environ.get(name, match[0])

    return map_texts(value, lambda text, key: VARIABLE.sub(lambda match: look_up(match, key), text), key)


def escape(value: Any) -> Any:
    """The inverse of `expand`: protects text that looks like a variable."""
    return map_texts(value, lambda text, _: VARIABLE.sub(lambda match: f"{match[1]}$${{{match[2]}}}", text))


def has_variables(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(has_variables, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and any(not match[1] for match in VARIABLE.finditer(value))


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
