"""Puts prompts in a model's chat template."""

from typing import Any

from covey.config.data import DataConfig
from covey.data.values import is_parts, media_of, text_of
from covey.errors import UserError
from covey.rollouts import Messages

_MARK = "Partridge"


def encode(content: str | Messages, tokenizer: Any, config: DataConfig) -> list[int]:
    """The tokens after which the model responds."""
    system = config.system_prompt
    if media := media_of(content):
        raise UserError(f"the prompt has a part of type {media[0]['type']!r}, but this task reads text alone.")
    if is_parts(content):
        content = text_of(content)
    if isinstance(content, str) and not (config.chat_template and tokenizer.chat_template):
        return list(tokenizer(f"{system}\n\n{content}" if system else content, verbose=False)["input_ids"])
    if not tokenizer.chat_template:
        raise UserError("the prompt is a list of messages, but the model has no chat template. Give plain strings.")
    turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
    messages = [{**turn, "content": text_of(turn)} for turn in turns]
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    prefilled = messages[-1]["role"] == "assistant"
    text = _render(messages, tokenizer, config, add_generation_prompt=not prefilled, continue_final_message=prefilled)
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def end_of_turn(tokenizer: Any, config: DataConfig) -> int | None:
    """The special token with which the chat template closes the assistant's turn, if it has one."""
    if not (config.chat_template and tokenizer.chat_template):
        return None
    try:
        text = _render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}], tokenizer, config)
    except UserError:
        return None
    after = tokenizer(text.partition(_MARK)[2].lstrip(), add_special_tokens=False)["input_ids"]
    return int(after[0]) if after and after[0] in tokenizer.added_tokens_decoder else None


def _render(messages: Messages, tokenizer: Any, config: DataConfig, **options: bool) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options, **config.template_kwargs))
    except Exception as error:  # A template is the model's own program, and may raise anything.
        roles = ", ".join(message["role"] for message in messages[:8])
        raise UserError(
            f"the model's chat template refuses these messages ({roles}): {str(error).rstrip('.')}. "
            "Change the messages, data.system_prompt or data.template_kwargs."
        ) from None
