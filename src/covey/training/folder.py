"""The run folder: its lock, its config and its logs."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from covey.config.load import dump_config, load_config
from covey.config.schema import Config
from covey.errors import UserError
from covey.report.rollout_log import forget_rollouts
from covey.training import storage
from covey.training.changes import refused_changes
from covey.training.checkpoints import find_checkpoints

_LOGS = ("metrics.jsonl", "evals.jsonl")
_OURS = ("config.yaml", *_LOGS, "rollouts", "checkpoints", "final")


class RunFolder:
    """Only the first rank calls these methods."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so a killed run leaves none behind."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"output.dir: another run is using {self.path}. Stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise UserError(f"output.dir: cannot write to {self.path}: {error.strerror}.") from None
        with lock:
            yield

    def admit(self, config: Config) -> bool:
        """Refuses a config that would spoil what is here. Returns whether this very run is already complete."""
        stored = self.path / "config.yaml"
        if not stored.exists() or not stored.read_text(encoding="utf-8", errors="replace").startswith("version: "):
            if taken := [name for name in _OURS if (self.path / name).exists()]:
                raise UserError(f"output.dir: {self.path} has a {taken[0]} that no run wrote. Choose another folder.")
            return False
        checkpoints, finished = find_checkpoints(self.path), (self.path / "final").exists()
        if not checkpoints and not finished and not self.log_sizes()["metrics.jsonl"]:
            return False  # An attempt that never took a step has nothing to protect.
        _, old = load_config(stored)
        if changes := refused_changes(old, config, checkpoints[-1].state["stage"] if checkpoints else 0):
            raise UserError(
                f"output.dir: {self.path} holds a run with other settings. Restore them, or choose another folder.\n  "
                + "\n  ".join(changes)
            )
        # A run may be extended, so equal lengths in both directions mean the same run.
        same = not refused_changes(config, old, 0)
        if finished and not checkpoints and not same:
            raise UserError(
                f"output.dir: the run in {self.path} kept no checkpoint, so it cannot be extended. "
                f"Start a new one with model.name={self.path / 'final'}."
            )
        return finished and not checkpoints

    def begin(self, config: Config, state: dict[str, Any] | None) -> None:
        """Stores the config, and takes the logs back to where the checkpoint left them."""
        storage.write_text(self.path / "config.yaml", dump_config(config))
        for name in ("rollouts", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)
        for leftover in (self.path / "checkpoints").glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        for name, size in self.log_sizes().items():
            (self.path / name).touch()
            os.truncate(self.path / name, min(size, state["logs"][name]) if state else 0)
        forget_rollouts(self.path, after=state["step"] if state else 0)

    def append(self, log: str, row: dict[str, Any]) -> None:
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        with storage.explaining_write(self.path / log), (self.path / log).open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def log_sizes(self) -> dict[str, int]:
        return {name: (self.path / name).stat().st_size if (self.path / name).exists() else 0 for name in _LOGS}
