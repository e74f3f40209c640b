"""Everything that follows a run as it goes."""

from pathlib import Path
from typing import Any

from covey.config.schema import Config
from covey.report.progress import ProgressDisplay


class Reporters:
    """Only the first rank's are active."""

    def __init__(self, config: Config, active: bool) -> None:
        self._listeners = [ProgressDisplay()] if active else []

    def begin(self, stage: str, done: int, steps: int) -> None:
        for listener in self._listeners:
            listener.begin(stage, done, steps)

    def step(self, row: dict[str, Any]) -> None:
        for listener in self._listeners:
            listener.step(row)

    def evaluation(self, row: dict[str, Any]) -> None:
        for listener in self._listeners:
            listener.evaluation(row)

    def finish(self, final: Path) -> None:
        """`final` holds the trained model, and is about to take its name."""
        self.close()

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
