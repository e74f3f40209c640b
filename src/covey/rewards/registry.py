"""Turns the entries of `rewards` into rewards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from covey.config.rewards import RewardConfig
from covey.config.schema import Config
from covey.errors import UserError, suggest
from covey.plugins import load_object
from covey.rewards.base import Reward, Score
from covey.rollouts import Group

if TYPE_CHECKING:
    from covey.policy import Policy

TextReward = Callable[..., Sequence[float | None]]


def math(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    from math_verify import parse, verify

    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    golds = [str(gold).rpartition("####")[2] for gold in answer]
    return [float(verify(parse(f"${gold}$"), parse(text))) for text, gold in zip(texts, golds, strict=True)]


BUILT_IN: dict[str, TextReward] = {"math": math}


class FunctionReward(Reward):
    """A function in TRL's signature."""

    def __init__(self, name: str, weight: float, function: TextReward) -> None:
        super().__init__(name, weight)
        self._function = function

    def __call__(self, groups: Sequence[Group]) -> list[Sequence[Score]]:
        return [self._score(group) for group in groups]

    def _score(self, group: Group) -> Sequence[Score]:
        prompt, size = group.prompt, len(group.rollouts)
        chat = not isinstance(prompt.content, str)
        return self._function(
            prompts=[prompt.content] * size,
            completions=[[{"role": "assistant", "content": r.text}] if chat else r.text for r in group.rollouts],
            completion_ids=[rollout.response for rollout in group.rollouts],
            **{key: [value] * size for key, value in prompt.row.items() if key != "prompt"},
        )


def find_function(entry: RewardConfig, own: dict[str, TextReward]) -> TextReward:
    """`own` holds a recipe's rewards, which come before the built-in ones."""
    known = BUILT_IN | own
    if not isinstance(entry.name, str):
        return entry.name
    if ".py:" in entry.name:
        function: TextReward = load_object(entry.name, "rewards")
        return function
    if entry.name not in known:
        raise UserError(f"rewards: '{entry.name}' is not built in, nor file.py:function. {suggest(entry.name, known)}")
    return known[entry.name]


def build_rewards(
    entries: Sequence[RewardConfig], config: Config, policy: Policy, own: dict[str, TextReward]
) -> list[Reward]:
    return [FunctionReward(entry.column, entry.weight, find_function(entry, own)) for entry in entries]
