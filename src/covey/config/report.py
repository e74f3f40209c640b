"""Settings under `report`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from covey.config.section import Section

_Name = Annotated[str, Field(min_length=1)]


class ReportConfig(Section):
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """Where metrics go beside the run folder. A tracker that fails is dropped with a warning."""
    project: _Name | None = None
    """The trackers' project. Unset: `covey`, or for W&B its own `WANDB_PROJECT`."""
    run_name: _Name | None = None
    """The run's name in trackers, in `covey view` and on the model card. Unset: the run folder's name."""

    @field_validator("trackers", mode="before")
    @classmethod
    def _accept_one(cls, trackers: Any) -> Any:
        return [trackers] if isinstance(trackers, str) else trackers
