"""Settings under `turns`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_serializer, field_validator

from covey.config.rewards import IN_MEMORY
from covey.config.section import Section, anchor
from covey.errors import UserError


class TurnsConfig(Section):
    tool: str | Callable[..., Any] | None = None
    """`file.py:function`, or from Python a function: a turn's text to an observation, or to None to end the episode."""
    max_turns: PositiveInt = 5
    """The model's turns in an episode with a tool. Each may be `rollout.max_new_tokens` long."""
    max_scored_turns: PositiveInt | None = None
    """Train on a random choice of this many turns of each episode. Unset: all."""
    max_observation_tokens: PositiveInt = 512
    """A longer observation is cut, and ends in `...`."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a turn, such as `</search>`, beside the stop tokens."""
    role: Literal["user", "tool", "inline"] = "user"
    """Whose message an observation is. `inline` continues the model's own, as happens without a chat template."""
    template: str = "{}"
    """Text around each observation, which stands at `{}`."""
    timeout: PositiveFloat = 60.0
    """Seconds after which a call is given up, and the model is told so."""
    concurrency: PositiveInt = 16
    """Calls that run at once on each rank, in threads. Use 1 for a tool that is not thread-safe."""
    keep_latents: bool = True
    """Whether spliced embeddings stay in the context of later turns."""

    @field_validator("tool")
    @classmethod
    def _anchor(cls, tool: Any) -> Any:
        if isinstance(tool, str) and ".py:" in tool:
            file, function = tool.rsplit(":", 1)
            return f"{anchor(file)}:{function}"
        return tool

    @field_validator("template")
    @classmethod
    def _check_template(cls, template: str) -> str:
        if template.count("{}") != 1:
            raise ValueError("write {} once, where the observation goes")
        return template

    @field_serializer("tool", when_used="json")
    def _store(self, tool: str | Callable[..., Any] | None) -> str | None:
        return IN_MEMORY + getattr(tool, "__name__", type(tool).__name__) if callable(tool) else tool

    def check_files(self) -> None:
        file = self.tool.rsplit(":", 1)[0] if isinstance(self.tool, str) and ".py:" in self.tool else None
        if file and not Path(file).is_file():
            raise UserError(f"turns.tool: there is no file {file}. Paths are relative to the current folder.")
