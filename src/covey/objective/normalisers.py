"""Normalisers. Each gives the weight of one token of a rollout with `length` trained tokens."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Totals:
    """The size of a whole update, over all micro-batches and ranks."""

    rollouts: int
    tokens: int
    max_new_tokens: int


Normaliser = Callable[[int, Totals], float]


def sequence_mean(length: int, totals: Totals) -> float:
    """GRPO: the mean over rollouts of each one's mean."""
    return 1 / (totals.rollouts * length)


def token_mean(length: int, totals: Totals) -> float:
    """DAPO and BNPO: the mean over all tokens."""
    return 1 / totals.tokens


def constant(length: int, totals: Totals) -> float:
    """Dr. GRPO: a denominator that no sampled length changes."""
    return 1 / (totals.rollouts * totals.max_new_tokens)


def sequence_sum(length: int, totals: Totals) -> float:
    """REINFORCE: the mean over rollouts of each one's sum."""
    return 1 / totals.rollouts


NORMALISERS: dict[str, Normaliser] = {
    "sequence": sequence_mean,
    "token": token_mean,
    "constant": constant,
    "sum": sequence_sum,
}
