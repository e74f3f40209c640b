"""Draws tokens by inverting the cumulative distribution, so each row's draw depends on its own number alone."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from covey.config.rollout import RolloutConfig
from covey.cpu.library import library_for
from covey.model.distribution import Distribution

_BLOCK = 256


@dataclass(frozen=True)
class Draws:
    tokens: list[int]
    logprobs: list[float]
    candidates: list[list[int]] | None = None


def draw_from_logits(
    logits: Tensor, distribution: Distribution, unstoppable: Tensor, uniforms: Tensor, settings: RolloutConfig
) -> Draws:
    """`draw`, from [N, V] logits that it may overwrite. Untruncated, a CPU needs no table of log-probabilities."""
    library = library_for(logits) if settings.temperature and settings.top_p == 1 and not settings.top_k else None
    if library is None:
        return draw(distribution.log_softmax(logits, unstoppable), uniforms, settings)
    distribution.mask(logits, unstoppable)
    tokens, logprobs = torch.empty(len(logits), dtype=torch.int64), torch.empty(len(logits), dtype=torch.float32)
    library.run("draw", logits.contiguous(), uniforms, tokens, logprobs, *logits.shape, 1 / distribution.temperature)
    return Draws(tokens.tolist(), logprobs.tolist())


def draw(logprobs: Tensor, uniforms: Tensor, settings: RolloutConfig) -> Draws:
    """One token for each row of [N, V] log-probabilities, given N float64 numbers in [0, 1)."""
    if settings.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    elif settings.top_p == 1 and not settings.top_k:
        tokens = _invert_by_blocks(logprobs.exp(), uniforms)
    else:
        masses, ids = _truncate(logprobs, settings.top_p, settings.top_k)
        tokens = ids.gather(1, _invert(masses, uniforms)[0])
        if settings.replay_truncation:
            renormalised = logprobs.gather(1, tokens)[:, 0] - masses.sum(-1).log()
            counts = (masses > 0).sum(-1).tolist()
            kept = [row[:count].tolist() for row, count in zip(ids.cpu(), counts, strict=True)]
            return Draws(tokens[:, 0].tolist(), renormalised.tolist(), kept)
    return Draws(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist())


def _invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which each uniform falls, [N, 1], and where in that column, again uniform."""
    masses = masses.double()
    cumulative = masses.cumsum(-1)
    point = uniforms[:, None] * cumulative[:, -1:]
    column = torch.searchsorted(cumulative, point, right=True).clamp(max=masses.shape[1] - 1)
    mass = masses.gather(1, column)
    within = (point - cumulative.gather(1, column) + mass) / mass
    return column, within[:, 0].clamp(0, 1 - 1e-12)


def _invert_by_blocks(masses: Tensor, uniforms: Tensor) -> Tensor:
    """A block first, then a token in it: sums vectorise, whereas a running sum over the vocabulary does not."""
    rows, vocabulary = masses.shape
    blocks = (pad(masses, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else masses).view(rows, -1, _BLOCK)
    block, uniforms = _invert(blocks.sum(-1), uniforms)
    token, _ = _invert(blocks[torch.arange(rows, device=masses.device), block[:, 0]], uniforms)
    return (block * _BLOCK + token).clamp(max=vocabulary - 1)


def _truncate(logprobs: Tensor, top_p: float, top_k: int) -> tuple[Tensor, Tensor]:
    """The likeliest tokens' probabilities, zero past the cut, and their ids. Top-p applies to what top-k leaves."""
    vocabulary = logprobs.shape[1]
    count = min(top_k or 64, vocabulary)
    while True:
        best, ids = logprobs.topk(count)
        masses = best.exp()
        # Most nuclei are small, so widening the search beats sorting the vocabulary.
        if top_k or count == vocabulary or not bool((masses.sum(-1) < top_p).any()):
            break
        count = min(8 * count, vocabulary)
    if top_p < 1:
        threshold = top_p * masses.sum(-1, keepdim=True) if top_k else top_p
        masses = masses.masked_fill(masses.cumsum(-1) - masses >= threshold, 0)
    return masses, ids
