"""Estimates from per-prompt scores. Prompts are the independent draws; a prompt's samples are not."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

_QUANTILE = 0.975
_Z = NormalDist().inv_cdf(_QUANTILE)


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean: Wilson's for scores of 0 and 1, and Student's for others.

    It stays within [0, 1] if the scores do.
    """
    if not scores:
        return -math.inf, math.inf
    low, high = _wilson(fmean(scores), len(scores)) if set(scores) <= {0, 1} else _student(scores)
    return (max(0.0, low), min(1.0, high)) if min(scores) >= 0 and max(scores) <= 1 else (low, high)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Chen et al. (2021): the chance that k of the samples, drawn without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority_score(answers: Sequence[Hashable | None], scores: Sequence[float]) -> float:
    """The score of the commonest answer, or the mean over those that tie. None has no vote."""
    votes = Counter((answer, score) for answer, score in zip(answers, scores, strict=True) if answer is not None)
    most = max(votes.values(), default=0)
    return fmean([score for (_, score), count in votes.items() if count == most] or [0.0])


@dataclass(frozen=True)
class Comparison:
    difference: float
    low: float
    high: float
    p_value: float
    """Two-sided, against the hypothesis that the two score alike."""
    better: int
    """Prompts whose score rose."""
    worse: int
    n: int


def compare(before: Sequence[float], after: Sequence[float]) -> Comparison:
    """Pairs the scores by prompt. For 0 and 1: McNemar's exact test and Agresti and Min's interval; else Student's."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    n, better, worse = len(changes), sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    if {*before, *after} <= {0, 1}:
        centre = (better - worse) / (n + 2)
        reach = _Z * math.sqrt(better + worse + 1 - (better - worse) * centre) / (n + 2)
        low, high, p_value = max(-1.0, centre - reach), min(1.0, centre + reach), _sign_test(better, worse)
    else:
        low, high = _student(changes)
        p_value = _t_test(changes) if len(set(changes)) > 1 else _sign_test(better, worse)
    return Comparison(fmean(changes), low, high, p_value, better, worse, n)


def _wilson(share: float, n: int) -> tuple[float, float]:
    centre, reach = share + _Z**2 / (2 * n), _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    # At 0 and 1 an end equals the share, but for rounding.
    return min(share, (centre - reach) / (1 + _Z**2 / n)), max(share, (centre + reach) / (1 + _Z**2 / n))


def _student(values: Sequence[float]) -> tuple[float, float]:
    from scipy.special import stdtrit

    if len(values) < 2:
        return -math.inf, math.inf
    reach = float(stdtrit(len(values) - 1, _QUANTILE)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - reach, fmean(values) + reach


def _t_test(changes: Sequence[float]) -> float:
    from scipy.special import stdtr

    return 2 * float(stdtr(len(changes) - 1, -abs(fmean(changes)) * math.sqrt(len(changes)) / stdev(changes)))


def _sign_test(better: int, worse: int) -> float:
    tail = sum(math.comb(better + worse, k) for k in range(min(better, worse) + 1))
    return min(1.0, 2 * tail / (1 << (better + worse)))
