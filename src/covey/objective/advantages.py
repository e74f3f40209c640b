"""Advantage estimators. Each maps one group's rewards, at least two and not all equal, to its advantages."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev

Advantage = Callable[[Sequence[float]], list[float]]


def centred(rewards: Sequence[float]) -> list[float]:
    """Dr. GRPO (Liu et al. 2025): R − mean."""
    mean = fmean(rewards)
    return [reward - mean for reward in rewards]


def standardised(rewards: Sequence[float], epsilon: float = 1e-4) -> list[float]:
    """GRPO (Shao et al. 2024): (R − mean) / (sample standard deviation + ε)."""
    scale = stdev(rewards) + epsilon
    return [advantage / scale for advantage in centred(rewards)]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """RLOO (Ahmadian et al. 2024): R − mean of the others."""
    scale = len(rewards) / (len(rewards) - 1)
    return [advantage * scale for advantage in centred(rewards)]


def estimate(rewards: Sequence[float | None], estimator: Advantage) -> list[float]:
    """Applies `estimator` to the rewards that exist. Missing ones get zero, and so do equal ones, exactly."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    advantages = iter(estimator(scored))
    return [0.0 if reward is None else next(advantages) for reward in rewards]
