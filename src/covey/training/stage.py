"""What a recipe is handed for each stage, and the parts that it hands back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

from torch import Tensor

from covey.config.rewards import RewardConfig
from covey.errors import UserError
from covey.model.distribution import Distribution
from covey.model.loading import base_name
from covey.model.pack import Family
from covey.objective.objective import Objective
from covey.recipe import C, Recipe
from covey.rewards.base import Reward
from covey.rewards.overlong import Overlong
from covey.rewards.registry import build_rewards

if TYPE_CHECKING:
    from covey.policy import Policy
    from covey.rollouts import Group
    from covey.training.learner import Learner
    from covey.training.weights import Snapshot
    from covey.training.world import World

_VLLM_IMPORTANCE_CAP = 2.0
"""Another engine's kernels round differently, so its samples are always importance-corrected."""

Reference = Callable[[], AbstractContextManager[Any]]
"""Inside its context, the policy is the reference. So a reference replays interventions exactly as the policy does."""


@dataclass
class Stage(Generic[C]):
    name: str
    index: int
    config: C
    """The run's config with this stage's changes."""
    recipe: Recipe[C]
    learner: Learner
    step: int = 0
    """Steps that this stage has finished."""
    steps: int = 0
    """Steps that it is to take, once its data is known."""

    @property
    def policy(self) -> Policy:
        return self.learner.policy

    @property
    def world(self) -> World:
        return self.learner.world

    @property
    def folder(self) -> Path:
        return Path(self.config.output.dir)

    @property
    def distribution(self) -> Distribution:
        if self.config.train.method == "sft":
            return Distribution()
        return self.policy.distribution(self.config.rollout.temperature)

    def logprobs(self, families: Sequence[Family], distribution: Distribution | None = None) -> list[Tensor]:
        """For each rollout in order, the log-probabilities of its choices. Every rank must call it together."""
        return self.learner.logprobs(families, distribution or self.distribution, self.config.train.micro_batch_tokens)

    def rewards(self, entries: Sequence[RewardConfig]) -> list[Reward]:
        own = self.recipe.text_rewards(self.config)
        return build_rewards(entries, self.config, self.policy, own, lambda: (self.step, self.steps))


class Hook:
    """Runs after each step's updates. Its state is checkpointed."""

    def after_step(self, stage: Stage[Any], groups: Sequence[Group]) -> dict[str, float] | None:
        """`stage.step` already counts this step. What it returns joins the step's metrics."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values, the same on every rank. A resume fills the tensors in place."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back the JSON values."""


class Kept(Hook):
    """Puts a snapshot in checkpoints."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def state_dict(self) -> dict[str, Any]:
        return dict(self.snapshot.tensors)


@contextmanager
def assembled(stage: Stage[Any]) -> Iterator[Parts]:
    """The recipe's parts for a stage. Their rewards are closed on the way out."""
    parts = stage.recipe.assemble(stage)
    with ExitStack() as stack:
        for reward in parts.rewards:
            stack.callback(reward.close)
        if not parts.rewards and stage.config.train.method == "rl":
            raise UserError("rewards: the list is empty, so RL has nothing to learn from. Name at least one.")
        yield parts


@dataclass
class Parts:
    rewards: list[Reward]
    objective: Objective
    reference: Reference | None = None
    """Unset: the weights with which the stage began, if the objective needs a reference at all."""
    hooks: list[Hook] = field(default_factory=list)

    @classmethod
    def from_config(cls, stage: Stage[Any]) -> Parts:
        config = stage.config
        if config.train.method == "sft":
            return cls([], Objective.supervised())
        rewards = stage.rewards(config.rewards)
        if share := config.objective.settled().overlong_share:
            rewards.append(Overlong(config.rollout.max_new_tokens, share))
        objective = Objective.from_config(config.objective)
        if config.vllm.enabled and not (objective.importance_cap or objective.ratio_to_sampler):
            objective = replace(objective, importance_cap=_VLLM_IMPORTANCE_CAP)
        return cls(rewards, objective)

    def supply_reference(self, stage: Stage[Any]) -> None:
        """Must run before a checkpoint is loaded, so that a resumed policy never becomes its own reference."""
        if self.reference is not None or not self.objective.needs_reference:
            return
        settings = stage.config.model
        fresh = stage.index == 0 and base_name(settings) == settings.name
        if fresh and all("lora_" in name and name.startswith("network.") for name in stage.learner.weights.live):
            self.reference = stage.policy.network.adapter_off
            return
        snapshot = stage.learner.weights.snapshot()
        self.reference = snapshot.applied
        # The first stage's starting weights load again from `model.name`; a later stage's exist nowhere else.
        if stage.index > 0:
            self.hooks.append(Kept(snapshot))
