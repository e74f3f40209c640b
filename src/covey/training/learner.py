"""A policy as it is placed on the ranks: how it samples, how it scores, and where its gradients go."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from covey.config.rollout import RolloutConfig
from covey.config.schema import Config
from covey.model.distribution import Distribution
from covey.model.hardware import compute_dtype, memory_bytes
from covey.model.network import Network
from covey.model.pack import Family, Pack, split_by_tokens
from covey.policy import Policy
from covey.rollouts import Group, Prompt, Rollout
from covey.training.weights import Weights
from covey.training.world import World

_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_FILLER: Family = (Prompt("filler", [0]), [Rollout.given([0])])


class Learner:
    """Every rank must call each method together, since under sharding each one communicates."""

    def __init__(self, policy: Policy, config: Config, world: World) -> None:
        self.policy, self.world = policy, world
        dtype = compute_dtype(config.model.dtype, world.device)
        self._replica = None
        if config.parallel.sharding != "none" and world.size > 1:
            from covey.training.sharding import shard

            self._replica = shard(policy, world, dtype)
        self.weights = Weights(policy, dtype)
        setting = config.model.gradient_checkpointing
        for network in (module for module in policy.modules() if isinstance(module, Network)):
            network.checkpoint_above = (
                self._tokens_that_fit(network) if setting == "auto" else 0 if setting else math.inf
            )

    @property
    def sharded(self) -> bool:
        return self._replica is not None

    def enter_stage(self, name: str) -> None:
        for policy in (self.policy, *([self._replica.policy] if self._replica else [])):
            policy.enter_stage(name)

    def sample(self, prompts: Sequence[Prompt], settings: RolloutConfig, seed: int = 0) -> list[Group]:
        with self._whole(self.weights.dtype) as policy:
            return policy.sample(prompts, settings, seed)

    def packs(self, families: Sequence[Family], tokens: int | None = None) -> Iterator[tuple[Pack, bool]]:
        """Micro-batches, each with whether it is real. Sharded ranks with fewer get fillers, to keep in step."""
        longest = max((len(prompt.tokens) for prompt, _ in families), default=0)
        budget = tokens or max(_MICRO_BATCH_TOKENS[self.world.device.type], 2 * longest)
        batches = split_by_tokens(families, budget, share=self.policy.network.fast)
        fillers = self.world.max(len(batches)) - len(batches) if self.sharded else 0
        for batch in batches:
            yield Pack(batch, self.world.device), True
        for _ in range(fillers):
            yield Pack([_FILLER], self.world.device), False

    @torch.no_grad()
    def logprobs(
        self, families: Sequence[Family], distribution: Distribution, tokens: int | None = None
    ) -> list[Tensor]:
        """For each rollout in order, the log-probabilities of its choices, without gradient."""
        scored: list[Tensor] = []
        for pack, real in self.packs(families, tokens):
            logprobs = self.policy(pack, distribution).logprobs
            if real:
                scored += logprobs.split(
                    [len(self.policy.choices(r)) for _, rollouts in pack.families for r in rollouts]
                )
        return scored

    def backward(self, loss: Tensor) -> None:
        # FSDP2 averages over ranks, but each loss is already its share of the whole update's.
        (loss * self.world.size if self.sharded else loss).backward()

    def finish_gradients(self) -> None:
        """Afterwards every trained master holds the gradient of the whole update."""
        gradients = []
        for master in self.weights.unfrozen().values():
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            gradients.append(master.grad)
        if not self.sharded:
            self.world.sum_in_place(gradients)

    def save(self, folder: Path) -> None:
        """Writes the policy, at full precision, from the first rank."""
        with self.weights.at_full_precision(), self._whole(None) as policy:
            if self.world.is_main:
                policy.save(folder)

    def _whole(self, dtype: torch.dtype | None) -> AbstractContextManager[Policy]:
        return self._replica.filled(dtype) if self._replica else nullcontext(self.policy)

    def _tokens_that_fit(self, network: Network) -> float:
        """How many positions' activations fit beside weights, gradients and optimiser state."""
        width, itemsize = network.config.hidden_size, self.weights.dtype.itemsize
        inner = getattr(network.config, "intermediate_size", None)
        per_token = max(1, len(network.layers)) * (14 * width + 4 * (inner if isinstance(inner, int) else 4 * width))
        state = sum(w.numel() * (itemsize + 16 * w.requires_grad) for w in self.policy.parameters())
        free = 0.7 * memory_bytes(self.world.device) - state / (self.world.size if self.sharded else 1)
        return float(free / (per_token * itemsize))
