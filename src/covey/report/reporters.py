"""Everything that follows a run as it goes."""

from pathlib import Path
from typing import Any

from covey.config.schema import Config
from covey.report.model_card import write_model_card
from covey.report.progress import ProgressDisplay
from covey.report.trackers import Tracker


class Reporters:
    """Only the first rank's are active."""

    def __init__(self, config: Config, active: bool) -> None:
        self._config = config
        self._display = ProgressDisplay() if active else None
        self._trackers = [Tracker(name, config) for name in dict.fromkeys(config.report.trackers) if active]

    def begin(self, stage: str, done: int, steps: int) -> None:
        if self._display:
            self._display.begin(stage, done, steps)

    def step(self, row: dict[str, Any]) -> None:
        if self._display:
            self._display.step(row)
        for tracker in self._trackers:
            tracker.step(row)

    def evaluation(self, row: dict[str, Any]) -> None:
        if self._display:
            self._display.evaluation(row)
        for tracker in self._trackers:
            tracker.evaluation(row)

    def finish(self, final: Path) -> None:
        """`final` holds the trained model, and is about to take its name."""
        write_model_card(self._config, final)
        self.close(complete=True)

    def close(self, complete: bool = False) -> None:
        if self._display:
            self._display.close()
        for tracker in self._trackers:
            tracker.close(complete)
