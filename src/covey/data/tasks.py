"""Tasks: a row and the training's progress become a `Prompt`."""

from __future__ import annotations

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from covey.config.data import DataConfig
from covey.data import chat
from covey.data.columns import ignored_media
from covey.data.lengths import find_overlong, prompt_limit
from covey.data.rows import Without, where
from covey.data.table import Table
from covey.data.values import as_prompt
from covey.errors import UserError
from covey.rollouts import Messages, Prompt, Rollout

if TYPE_CHECKING:
    from covey.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """Where a stage stands. Outside training, such as in evaluation, `training` is false."""

    training: bool = False
    step: int = 0
    """Steps that the stage has finished."""
    steps: int = 0
    epoch: int = 0
    seed: int = 0
    """The same for all prompts of a batch, on every rank."""


class Task(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def prompt(self, index: int, progress: Progress) -> Prompt:
        """Must depend on its arguments alone, or a resumed run would differ."""

    def length(self, index: int) -> int:
        """The prompt's tokens, media included."""
        return len(self.prompt(index, Progress()).tokens)

    def target(self, prompt: Prompt) -> Rollout:
        """The response that SFT imitates."""
        raise UserError("train.method: this recipe's data has no responses to imitate. Set it to rl.")

    def screen(self) -> None:  # noqa: B027
        """Refuses or drops unusable rows, before the first step."""

    def prefetch(self, indices: Sequence[int]) -> None:  # noqa: B027
        """Hears which rows come next, and may start loading them in the background."""


class ChatTask(Task):
    """Strings or message lists, in the model's chat template."""

    reads_media: ClassVar[bool] = False
    """Whether a subclass shows the model the rows' pictures."""

    def __init__(self, table: Table, policy: Policy, config: DataConfig) -> None:
        self.table, self.policy, self.config = table, policy, config

    def __len__(self) -> int:
        return len(self.table)

    def prompt(self, index: int, progress: Progress) -> Prompt:
        row = dict(self.table[index])
        content = self.content(row, progress)
        try:
            tokens = self.encode(content)
        except UserError as error:
            raise UserError(f"{where(self.table, index)}: {error}") from None
        if not tokens:
            raise UserError(f"{where(self.table, index)}: the prompt is empty. Fill it or remove the row.")
        return Prompt(str(index), tokens, content, row)

    def screen(self) -> None:
        """Applies `data.max_prompt_tokens`. Dropping rows renumbers `table`."""
        if not self.reads_media and (column := ignored_media(self.table, self.config)):
            log.warning("The column %r is ignored: this recipe reads text alone. Choose one that reads media.", column)
        limit = prompt_limit(self.config.max_prompt_tokens, self.policy.network.context_length)
        if limit is None or not (overlong := dict(find_overlong(self, limit, Progress()))):
            return
        first = min(overlong)
        chosen = limit == self.config.max_prompt_tokens
        reason = "data.max_prompt_tokens allows" if chosen else "leave room for a response in the model's context"
        found = (
            f"{len(overlong):,} of {len(self):,} prompts have more than the {limit:,} tokens that {reason}. "
            f"The first, with {overlong[first]:,}, is {where(self.table, first)}"
        )
        mend = (
            f"raise data.max_prompt_tokens (the longest has {max(overlong.values()):,})" if chosen else "shorten them"
        )
        if len(overlong) == len(self):
            raise UserError(f"{found}. Dropping them would leave none, so {mend}.")
        if self.config.overlong == "refuse":
            raise UserError(f"{found}. Prompts are never cut: set data.overlong=drop, or {mend}.")
        log.warning("%s. They are dropped.", found)
        self.table = Without(self.table, list(overlong))

    def content(self, row: dict[str, Any], progress: Progress) -> str | Messages:
        """What the model is asked. It may add task data to `row`, which is this prompt's own copy."""
        content: str | Messages = row["prompt"]
        return content

    def encode(self, content: str | Messages) -> list[int]:
        return chat.encode(content, self.policy.tokenizer, self.config)

    def target(self, prompt: Prompt) -> Rollout:
        place, answer = where(self.table, int(prompt.id)), prompt.row.get("answer")
        if answer is None:
            raise UserError(
                f"{place}: there is no answer to imitate. Fill it, or set data.answer_key. "
                "For a conversation's last turn, set it to the conversation's column."
            )
        rollout = self.response(
            json.dumps(answer, ensure_ascii=False) if isinstance(answer, list | dict) else str(answer)
        )
        length, context = len(prompt.tokens) + len(rollout.tokens), self.policy.network.context_length
        if context is not None and length > context:
            raise UserError(
                f"{place}: prompt and answer have {length:,} tokens, but the model's context holds {context:,}. "
                "Shorten or remove the row."
            )
        return rollout

    def response(self, text: str) -> Rollout:
        """`text` and a stop token, as a rollout to imitate."""
        tokens = self.policy.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return Rollout.given([*tokens, *self._stop], text)

    @cached_property
    def _stop(self) -> list[int]:
        """The token that ends a turn, where the sampler stops at it; else the one that ends a text."""
        tokenizer, stop_ids = self.policy.tokenizer, self.policy.stop_ids
        if (closing := chat.end_of_turn(tokenizer, self.config)) in stop_ids:
            return [closing]
        return list(stop_ids[:1]) if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def as_rows(prompts: Sequence[Any]) -> list[dict[str, Any]]:
    """Rows from strings, message lists or rows."""
    rows = [dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt} for prompt in prompts]
    for number, row in enumerate(rows, 1):
        if isinstance(row.get("prompt"), list):
            try:
                row["prompt"] = as_prompt(row["prompt"])
            except UserError as error:
                raise UserError(f"Prompt {number}: {error}") from None
    return rows
