"""The recipe, and the base that it shares with others whose prompts hold media."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from covey.config.schema import Config
from covey.config.section import Section
from covey.recipe import C, Recipe
from covey.recipes.vision_r1.rewards import accuracy

if TYPE_CHECKING:
    import torch

    from covey.data.media_task import MediaTask
    from covey.data.table import Table
    from covey.policy import Policy
    from covey.rollouts import Group

Split = Literal["train", "eval"]


class MediaRecipe(Recipe[C], ABC):
    """Loads an image-text model with its processor, and a text-only model as any other recipe does."""

    def policy(self, config: C, device: torch.device) -> Policy:
        from covey.model.loading import takes_media
        from covey.model.vision_policy import VisionPolicy

        if takes_media(config.model):
            return VisionPolicy.with_media(config.model, config.media, device)
        return super().policy(config, device)

    def task(self, config: C, policy: Policy, split: Split) -> MediaTask | None:
        if (source := getattr(config.data, split)) is None:
            return None
        task = self.ask(config, policy, *self.read(config, source, split))
        if split == "eval" and config.media.shuffle_eval:
            task.shuffle_media()
        return task

    def read(self, config: C, source: str, split: Split) -> tuple[Table, Path]:
        """The rows, and the folder from which their relative paths start."""
        from covey.config.data import locate
        from covey.data.table import read_table

        path = Path(locate(source).name).absolute()
        return read_table(source, config.data), path if path.is_dir() else path.parent

    @abstractmethod
    def ask(self, config: C, policy: Policy, table: Table, folder: Path) -> MediaTask:
        """The task that puts these rows to the model."""

    def generate(self, config: C, policy: Policy, prompts: Sequence[Any]) -> list[Group]:
        """A string that spells a row in JSON is that row, which is how the command line names a picture."""
        from covey.data.tasks import Progress, as_rows

        # The run's own column names and media folder describe its data, and not these rows.
        media = config.media.model_copy(update={"video_key": None, "root": None})
        config = config.model_copy(update={"data": config.data.model_copy(update={"image_key": None}), "media": media})
        rows = as_rows([_revive(prompt) for prompt in prompts])
        columns = dict.fromkeys(column for row in rows for column in row)
        task = self.ask(config, policy, [columns | row for row in rows], Path.cwd())
        made = [task.prompt(index, Progress()) for index in range(len(task))]
        return policy.sample(made, config.rollout, config.train.seed)


class PromptingConfig(Section):
    instruction: str | None = (
        "First reason inside <think> </think> tags. Then give only the final answer inside <answer> </answer> tags."
    )
    """Added to every question, on a line of its own. Null adds nothing."""


class VisionR1Config(Config):
    vision_r1: PromptingConfig = PromptingConfig()


class VisionR1(MediaRecipe[VisionR1Config]):
    config_type = VisionR1Config

    def ask(self, config: VisionR1Config, policy: Policy, table: Table, folder: Path) -> MediaTask:
        from covey.data.media_task import MediaTask

        return MediaTask(table, policy, config, config.vision_r1.instruction, folder)

    def text_rewards(self, config: VisionR1Config) -> dict[str, Callable[..., Any]]:
        return {"accuracy": accuracy}

    def write_demo_data(self, config: VisionR1Config, folder: Path) -> None:
        from covey.recipes.vision_r1.counting import write_counting

        write_counting(folder)


def _revive(prompt: Any) -> Any:
    try:
        row = json.loads(prompt) if isinstance(prompt, str) else None
    except (ValueError, RecursionError):
        return prompt
    return row if isinstance(row, dict) and "prompt" in row else prompt
