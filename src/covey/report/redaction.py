"""Keeps tokens and API keys out of whatever is made to be shared."""

import re
from typing import Any

HIDDEN = "<hidden>"

_NAME = re.compile(
    r"(^|[_.-])(api[_-]?key|secret|password|passwd|credentials?|authorization)([_.-]|$)"
    r"|(^|[_.-])(hf|hub|auth|access|api|bearer|github|gh|huggingface|wandb|swanlab|openai)[_-](token|key)(_?\d+)?$"
    r"|(^|\.)token$",
    re.IGNORECASE,
)
_VALUE = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|wandb_v1_\w+|AKIA[A-Z0-9]{16})"
    r"|(?<=://)[^/\s@]+(?=@)"
    r"|(?<=[?&]token=)[^&\s]+|(?<=[?&]key=)[^&\s]+|(?<=[?&]api_key=)[^&\s]+"
)


def names_secret(name: str) -> bool:
    """Whether a setting or variable of this name holds a credential. `eos_token` and `prompt_key` do not."""
    return bool(_NAME.search(name))


def redact(value: Any) -> Any:
    """A copy without the values of secret settings, well-known key formats, or credentials inside addresses."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(item, str) and names_secret(str(key)) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [redact(item) for item in value]
    return _VALUE.sub(HIDDEN, value) if isinstance(value, str) else value
