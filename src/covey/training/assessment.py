"""Evaluates a saved run or a model, and compares a run with the model from which it started."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.config.layers import Settings
from covey.errors import UserError
from covey.recipe import Recipe
from covey.rewards.registry import find_function
from covey.seeds import derive_seed
from covey.training.restore import Saved, find_saved
from covey.training.statistics import compare

if TYPE_CHECKING:
    from covey.training.world import World

log = logging.getLogger(__name__)

_NO_DATA = "data.eval: there are no held-out rows. Add data.eval=FILE, with a file, a folder or a hub id."


def assess(source: str | Path, overrides: Iterable[str | Settings] = (), with_start: bool = True) -> dict[str, Any]:
    """The recipe's evaluation row. For a run it also holds the starting model's as `start`, and `comparison`."""
    saved = find_saved(source, overrides)
    _refuse_early(saved)

    from covey.training.world import joined

    with joined() as world:
        row = _evaluate(saved, saved, world)
        after = row.pop("scores", None)
        if with_start and saved.weights is not None:
            gc.collect()
            row["start"] = _evaluate(saved, replace(saved, weights=None), world)
            before = row["start"].pop("scores", None)
            pairs = [pair for pair in zip(before, after, strict=True) if None not in pair] if before and after else []
            if pairs:
                row["comparison"] = asdict(compare(*zip(*pairs, strict=True)))
    return row


def _refuse_early(saved: Saved) -> None:
    """Before any model loads, as far as the recipe keeps the core's ways."""
    from covey.training.evaluation import scoring_entry

    recipe, (_, config) = saved.recipe, saved.stage
    if config.data.eval is None and type(recipe).task is Recipe.task:
        raise UserError(_NO_DATA)
    # The training rows are not read, and may be gone.
    config.data.model_copy(update={"train": None}).check_files()
    if type(recipe).evaluate is Recipe.evaluate:
        find_function(scoring_entry(config), recipe.text_rewards(config))


def _evaluate(saved: Saved, model: Saved, world: World) -> dict[str, Any]:
    """Evaluates `model` with the settings of `saved`'s last stage, so that two models meet the same prompts."""
    from transformers import set_seed

    from covey.training.learner import Learner
    from covey.training.stage import Stage

    recipe, (name, config) = saved.recipe, saved.stage
    log.info("Evaluating %s", model.weights or config.model.name)
    # The run's own seed rebuilds the untrained parts of its starting policy.
    set_seed(derive_seed(saved.config.train.seed, "weights") % 2**32)
    learner = Learner(model.load(world.device), saved.config, world)
    learner.enter_stage(name)
    stage = Stage(name, list(saved.config.by_stage()).index(name), config, recipe, learner)
    task = recipe.task(config, stage.policy, "eval")
    if task is None:
        raise UserError(_NO_DATA)
    task.screen()
    return dict(recipe.evaluate(stage, task))
