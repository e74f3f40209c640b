"""Tasks: a row and the training's progress become a `Prompt`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from covey.config.data import DataConfig
from covey.data.table import Table
from covey.errors import UserError
from covey.rollouts import Messages, Prompt, Rollout

if TYPE_CHECKING:
    from covey.policy import Policy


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

    def target(self, prompt: Prompt) -> Rollout:
        """The response that SFT imitates."""
        raise UserError("train.method: this recipe's data has no responses to imitate. Set it to rl.")

    def screen(self) -> None:  # noqa: B027
        """Refuses or drops unusable rows, before the first step."""

    def prefetch(self, indices: Sequence[int]) -> None:  # noqa: B027
        """Hears which rows come next, and may start loading them in the background."""


class ChatTask(Task):
    """Strings or message lists, in the model's chat template."""

    def __init__(self, table: Table, policy: Policy, config: DataConfig) -> None:
        self.table, self.policy, self.config = table, policy, config

    def __len__(self) -> int:
        return len(self.table)

    def prompt(self, index: int, progress: Progress) -> Prompt:
        row = dict(self.table[index])
        content = self.content(row, progress)
        tokens = self.encode(content)
        if not tokens:
            raise UserError(f"The prompt of row {index + 1} is empty. Fill or remove it.")
        return Prompt(str(index), tokens, content, row)

    def length(self, index: int) -> int:
        """The prompt's tokens, media included."""
        return len(self.prompt(index, Progress()).tokens)

    def content(self, row: dict[str, Any], progress: Progress) -> str | Messages:
        """What the model is asked. It may add task data to `row`, which is this prompt's own copy."""
        content: str | Messages = row["prompt"]
        return content

    def encode(self, content: str | Messages) -> list[int]:
        tokenizer, system = self.policy.tokenizer, self.config.system_prompt
        if isinstance(content, str) and not (self.config.chat_template and tokenizer.chat_template):
            return list(tokenizer(f"{system}\n\n{content}" if system else content)["input_ids"])
        if not tokenizer.chat_template:
            raise UserError("The prompts are message lists, but the model has no chat template. Give plain strings.")
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        prefilled = messages[-1]["role"] == "assistant"
        text = tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            **self.config.template_kwargs,
        )
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    def target(self, prompt: Prompt) -> Rollout:
        if prompt.row.get("answer") is None:
            raise UserError(f"Row {int(prompt.id) + 1} has no answer to imitate. Fill it, or set data.answer_key.")
        return self.response(str(prompt.row["answer"]))

    def response(self, text: str) -> Rollout:
        """`text` and a stop token, as a rollout to imitate."""
        tokenizer = self.policy.tokenizer
        stop = self.policy.stop_ids[:1] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return Rollout.given([*tokenizer(text, add_special_tokens=False)["input_ids"], *stop], text)


def as_rows(prompts: Sequence[Any]) -> list[dict[str, Any]]:
    """Rows from strings, message lists or rows."""
    return [dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt} for prompt in prompts]
