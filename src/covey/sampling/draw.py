"""Draws tokens by inverting the cumulative distribution, so each row's draw depends on its own number alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from covey.config.rollout import RolloutConfig
from covey.kernels import table
from covey.kernels.attention import MASKED
from covey.kernels.twins import invert
from covey.model.distribution import Distribution


class Rule(NamedTuple):
    """The settings that decide a draw."""

    temperature: float
    top_p: float
    top_k: int
    replay_truncation: bool

    @classmethod
    def of(cls, settings: RolloutConfig) -> Rule:
        replayed = settings.replay_truncation and _truncates(settings)
        return cls(settings.temperature, settings.top_p, settings.top_k, replayed)


@dataclass(frozen=True)
class Draws:
    tokens: list[int]
    logprobs: list[float]
    candidates: list[list[int]] | None = None


def draw_from_logits(
    logits: Tensor, distribution: Distribution, unstoppable: Tensor, uniforms: Tensor, settings: RolloutConfig | Rule
) -> Draws:
    """One token for each row of [N, V] logits, which it may overwrite, given N float64 numbers in [0, 1)."""
    if not (settings.replay_truncation and _truncates(settings)):
        tokens, logprobs = draw_on_device(logits, distribution, unstoppable, uniforms, settings)
        return Draws(tokens.tolist(), logprobs.tolist())
    if settings.top_k:
        masses, ids = _top_k(distribution.log_softmax(logits, unstoppable), settings)
        column = invert(masses, uniforms)[0]
        tokens, logprobs = ids.gather(1, column)[:, 0], (masses.gather(1, column)[:, 0] / masses.sum(-1)).log()
        kept = [own[left].tolist() for own, left in zip(ids.cpu(), (masses > 0).cpu(), strict=True)]
    else:
        distribution.mask(logits, unstoppable)
        table.truncate(logits, distribution.temperature, settings.top_p)
        left = logits > MASKED / 2
        kept = [own.tolist() for own in left.nonzero()[:, 1].cpu().split(left.sum(-1).tolist())]
        tokens, logprobs = table.draw(logits, uniforms, distribution.temperature)
    return Draws(tokens.tolist(), logprobs.tolist(), kept)


def draw_on_device(
    logits: Tensor, distribution: Distribution, unstoppable: Tensor, uniforms: Tensor, settings: RolloutConfig | Rule
) -> tuple[Tensor, Tensor]:
    """The same tokens and their untruncated log-probabilities, with nothing read back from a GPU, as a graph needs."""
    if settings.temperature == 0:
        logprobs, tokens = distribution.log_softmax(logits, unstoppable).max(-1)
        return tokens, logprobs
    if settings.top_k:
        everything = distribution.log_softmax(logits, unstoppable)
        masses, ids = _top_k(everything, settings)
        tokens = ids.gather(1, invert(masses, uniforms)[0])
        return tokens[:, 0], everything.gather(1, tokens)[:, 0]
    distribution.mask(logits, unstoppable)
    if settings.top_p == 1:
        return table.draw(logits, uniforms, distribution.temperature)
    share = table.truncate(logits, distribution.temperature, settings.top_p)
    tokens, logprobs = table.draw(logits, uniforms, distribution.temperature)
    return tokens, logprobs + share


def _truncates(settings: RolloutConfig | Rule) -> bool:
    return bool(settings.temperature and (settings.top_p < 1 or settings.top_k))


def _top_k(logprobs: Tensor, settings: RolloutConfig | Rule) -> tuple[Tensor, Tensor]:
    """The likeliest tokens' probabilities and ids. Top-p applies to what top-k leaves, and zeroes the rest."""
    best, ids = logprobs.topk(min(settings.top_k, logprobs.shape[1]))
    masses = best.exp()
    if settings.top_p < 1:
        masses = masses.masked_fill(masses.cumsum(-1) - masses >= settings.top_p * masses.sum(-1, keepdim=True), 0)
    return masses, ids
