"""Settings under `output`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from covey.config.section import Section
from covey.errors import UserError


class OutputConfig(Section):
    dir: Annotated[str, Field(min_length=1)]
    """The run folder. Unset: a new folder under `runs/`. Give the same one again to resume."""
    save_every: NonNegativeInt = 100
    """Steps between checkpoints. Each stage's end is saved too; zero saves only when a signal stops the run."""
    keep: PositiveInt | None = 2
    """Newest checkpoints to keep, beside the best by evaluation score. Null keeps all."""
    weights_only: bool = False
    """Leave the optimiser out of checkpoints. They are a third of the size, but a resume is not exact."""
    log_rollouts: bool = True
    """Write every rollout to `rollouts/`."""

    def check_files(self) -> None:
        folder = Path(self.dir)
        if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
            raise UserError(f"output.dir: {blocker} is a file. Give a folder.")
