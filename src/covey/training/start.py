"""Starts a run. All that can be refused is refused here, before PyTorch is imported."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey.config.schema import Config
from covey.recipe import Recipe
from covey.report.console import show_logs
from covey.training.signals import catching_signals


def start(recipe: Recipe[Any], config: Config, write_data: Callable[[Path], None] | None = None) -> None:
    """`write_data` fills the run's `data` folder, for a demo or for rows in memory."""
    for stage in config.by_stage().values():
        recipe.check(stage)
        if write_data is None:
            stage.check_files()
    config.output.check_files()
    show_logs()
    with catching_signals() as request:
        from covey.training.run import run

        run(recipe, config, request, write_data)
