"""Settings under `data`."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from covey.config.section import Section, Source
from covey.errors import UserError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?(@.+)?")
_SUFFIXES = {".jsonl", ".json", ".parquet", ".csv", ".tsv"}


class DataConfig(Section):
    train: Source | None = None
    """A file, a folder, or a hub id as `name[:subset][@split]`."""
    eval: Source | None = None
    """Held-out rows, in the same forms."""
    prompt_key: str | None = None
    """The column of prompts: strings or message lists. Found by its usual names if unset."""
    answer_key: str | None = None
    """The column of gold answers, or of responses to imitate in SFT. Found by its usual names if unset."""
    image_key: str | None = None
    """The column of pictures. Found by its usual names if unset."""
    max_prompt_tokens: PositiveInt | None = None
    """The longest prompt, after the chat template and media. Unset: what the model's context allows."""
    overlong: Literal["refuse", "drop"] = "refuse"
    """What becomes of longer prompts. They are never cut."""
    system_prompt: str | None = None
    """A system message for prompts that have none."""
    chat_template: bool = True
    """Put string prompts in the model's chat template, where it has one."""
    template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    shuffle: bool = True
    """Draw training rows in a new seeded order each epoch."""

    def check_files(self) -> None:
        for key, source in (("data.train", self.train), ("data.eval", self.eval)):
            if source is None or Path(source).exists():
                continue
            if Path(source).suffix.lower() in _SUFFIXES or not _HUB_ID.fullmatch(source):
                raise UserError(f"{key}: there is no file {source}. Give a file, a folder or a hub id.")
