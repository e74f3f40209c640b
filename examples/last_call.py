"""A new method in one file: a response that runs long is told to answer, and advantages are ranks.

covey train examples/last_call.py:LastCall data.train=examples/problems.jsonl last_call.after=48
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import PositiveInt

import covey


class LastCallSettings(covey.Section):
    after: PositiveInt = 64
    """Tokens of free reasoning."""
    phrase: str = "\nThe answer is"
    """Forced after them."""
    answer_tokens: PositiveInt = 8
    """Tokens that may follow the phrase."""


class LastCallConfig(covey.Config):
    last_call: LastCallSettings = LastCallSettings()


class Interrupt(covey.Intervention):
    """The row records the forced tokens, so the trainer reads them as context and puts no loss on them."""

    def __init__(self, settings: LastCallSettings, phrase: list[int]) -> None:
        super().__init__()
        self.settings, self.phrase = settings, phrase

    def steer(self, rows: Sequence[covey.Row]) -> None:
        for row in rows:
            if row.length == self.settings.after and not row.done:
                row.force(self.phrase, kind="last call")
                row.limit = row.length + self.settings.answer_tokens


def ranks(rewards: Sequence[float]) -> list[float]:
    """The share of the other rollouts that each one beats, less the share that beat it."""
    return [sum((own > other) - (own < other) for other in rewards) / (len(rewards) - 1) for own in rewards]


class LastCall(covey.Recipe[LastCallConfig]):
    config_type = LastCallConfig

    def policy(self, config: LastCallConfig, device: torch.device) -> covey.Policy:
        policy = super().policy(config, device)
        phrase = policy.tokenizer.encode(config.last_call.phrase, add_special_tokens=False)
        return policy.intervene(Interrupt(config.last_call, phrase))

    def assemble(self, stage: covey.Stage[LastCallConfig]) -> covey.Parts:
        parts = super().assemble(stage)
        return replace(parts, objective=replace(parts.objective, advantage=ranks))
