"""From a recipe's name or a YAML file, with overrides, to a validated config."""

import os
import time
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any

from covey.config.layers import Settings, escape, expand, nest, overlay
from covey.config.problems import validate
from covey.config.schema import Config
from covey.config.text import dump_yaml, parse_override, read_settings
from covey.errors import UserError
from covey.plugins import find_recipe
from covey.recipe import Recipe


def load_config(source: str | Path, overrides: Iterable[str | Settings] = ()) -> tuple[Recipe[Any], Config]:
    """`source` is `recipe`, `recipe/preset`, `file.py:Class` or a YAML file. Later overrides win."""
    layers = [parse_override(item) if isinstance(item, str) else nest(item) for item in overrides]
    path = Path(source)
    if path.suffix.lower() in {".yaml", ".yml"} or path.is_file():
        layers.insert(0, read_settings(path))
    else:
        layers.insert(0, {"recipe": str(source)})
    given = reduce(overlay, layers)
    if given.get("version", 1) != 1:
        raise UserError(f"version: this covey reads config format 1, not {given['version']!r}. Upgrade covey.")

    name, recipe, presets = find_recipe(str(given.get("recipe", "grpo")))
    # A stored config is complete. Laying it over presets would let a later release change an old run.
    base = [] if "version" in layers[0] else [read_settings(preset) for preset in presets]
    settings = reduce(overlay, [*base, *layers, {"recipe": name}])

    if not isinstance(output := settings.get("output") or {}, dict):
        raise UserError(f"output: this is a section, but got {output!r}. Set one of its keys, such as output.dir.")
    folder = expand(output.get("dir") or _new_folder(name), {}, "output.dir")
    if isinstance(folder, str | int | float):
        if "\0" in str(folder):
            raise UserError("output.dir: a path cannot hold a null character.")
        folder = os.path.abspath(os.path.expanduser(str(folder)))  # noqa: PTH100, PTH111 (pathlib keeps `..`)
    settings = expand({**settings, "output": {**output, "dir": escape(folder)}}, {"COVEY_RUN": str(folder)})
    config = validate(recipe.config_type, _drop_empty_sections(settings, recipe.config_type))
    config.by_stage()
    return recipe, config


def dump_config(config: Config) -> str:
    """The complete config as YAML that `load_config` reads back unchanged."""
    settings = config.model_dump(mode="json", exclude={"stages"})
    stages = config.by_stage()
    settings["stages"] = {
        name: _differences(settings, stages[name].model_dump(mode="json", exclude={"stages"}))
        for name in config.stages
        if name in stages
    }
    return dump_yaml(escape(settings))


def _differences(common: Settings, stage: Settings) -> Settings:
    return {
        key: _differences(common[key], value)
        if isinstance(value, dict) and isinstance(common.get(key), dict)
        else value
        for key, value in stage.items()
        if key not in common or value != common[key]
    }


def _drop_empty_sections(settings: Settings, schema: type[Config]) -> Settings:
    """A heading whose keys are all commented out reads as null; it means the defaults."""
    return {key: value for key, value in settings.items() if value is not None or key not in schema.model_fields}


def _new_folder(recipe: str) -> str:
    label = recipe.rpartition(":")[2].lower()
    # Ranks start at different moments and must agree on the name.
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return f"runs/{label}"
    return f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}"
