"""The twins of the kernels for layers, the output head and sampling."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from covey.kernels.attention import MASKED
from covey.kernels.recompute import cheap

_BLOCK = 256
_SORTED_ROWS = 64


def norm(states: Tensor, weight: Tensor, epsilon: float, centred: bool = False) -> Tensor:
    """RMS norm over the last axis, in float32, rounded before the weight applies.

    A weight that is `centred` on zero, as in Gemma and Qwen3.5, has 1 added and applies before the rounding.
    """
    wide = states.float()
    unit = cheap(torch.mul, wide, torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon))
    if centred:
        return cheap(lambda unit, gain: (unit * gain).to(states.dtype), unit, 1 + weight.float())
    return cheap(torch.mul, weight, unit.to(states.dtype))


def gate(gates: Tensor, ups: Tensor) -> Tensor:
    """SwiGLU's product."""
    return cheap(torch.mul, cheap(functional.silu, gates), ups)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The rotary embedding of [B, heads, T, D] by [B, T, D] angles, pairing each value with the one D/2 further."""
    cos, sin, half = cos.unsqueeze(1), sin.unsqueeze(1), query.shape[-1] // 2
    query, key = (x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin for x in (query, key))
    return query, key


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(inputs, weight, bias)


def prepack(weight: Tensor, bias: Tensor | None, *, product: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    """A linear layer for many calls without gradient, between which its weights do not change."""
    return lambda inputs: product(inputs, weight, bias)


def project(hidden: Tensor, weight: Tensor, logits: Tensor) -> Tensor:
    """An output head's product, written into `logits`, outside autograd."""
    return torch.mm(hidden, weight.T, out=logits)


def project_backward(
    by_logit: Tensor, hidden: Tensor, weight: Tensor, by_weight: Tensor | None, *, add: Callable[..., Tensor]
) -> Tensor:
    """The gradient of `hidden`. That of `weight` is added to `by_weight`, which may be of a wider type."""
    if by_weight is not None and by_weight.dtype == by_logit.dtype:
        by_weight.addmm_(by_logit.T, hidden)
    elif by_weight is not None:
        add(by_logit.T @ hidden, by_weight)
    return by_logit @ weight


def accumulate(terms: Tensor, totals: Tensor) -> Tensor:
    """Adds to `totals`, which may be of a wider type, in place and outside autograd."""
    return totals.add_(terms)


class Softmax(Protocol):
    """The softmax of a chunk of logits, and then the gradient with respect to them.

    For logits z after temperature: ∂ log p(y) / ∂z = onehot(y) − p, and ∂H / ∂z = −p (log p + H).
    """

    def score(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """From [N, V] logits, which it may overwrite: each token's log-probability, and the entropy."""

    def gradient(self, by_logprob: Tensor, by_entropy: Tensor | None) -> Tensor:
        """Of the last chunk's logits, [N, V], given those of its scores."""


def softmax(buffer: Tensor, temperature: float) -> Softmax:
    """`buffer` is the largest chunk's logits."""
    return _Softmax(buffer, temperature)


class _Softmax:
    def __init__(self, buffer: Tensor, temperature: float) -> None:
        self._temperature = temperature
        self._scratch = torch.empty_like(buffer, dtype=torch.promote_types(buffer.dtype, torch.float32))

    def score(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        self._tokens, self._logprobs = tokens[:, None], log_softmax(logits, self._temperature)
        self._probabilities = torch.exp(self._logprobs, out=self._scratch[: len(logits)])
        self._entropy = -(self._probabilities[:, None, :] @ self._logprobs[:, :, None])[:, 0]
        return self._logprobs.gather(1, self._tokens)[:, 0], self._entropy[:, 0]

    def gradient(self, by_logprob: Tensor, by_entropy: Tensor | None) -> Tensor:
        factor = by_logprob = by_logprob[:, None] / self._temperature
        if by_entropy is not None:
            by_entropy = by_entropy[:, None] / self._temperature
            factor = self._logprobs.add_(self._entropy).mul_(by_entropy).add_(by_logprob)
        return self._probabilities.mul_(-factor).scatter_add_(1, self._tokens, by_logprob)


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """[N, V] logits, which it may overwrite, to log-probabilities in at least float32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if temperature != 1:
        logits /= temperature
    return torch.log_softmax(logits, -1, out=None if logits.requires_grad else logits)


def truncate(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """Masks all but each row's nucleus, in place, and returns the log of the probability that it had.

    The nucleus is the fewest tokens that hold `top_p`. Of equally likely tokens, those with lower ids come first.
    """
    kept = []
    for rows in logits.split(_SORTED_ROWS):
        masses = log_softmax(rows.clone(), temperature).exp_()
        best = _likeliest(masses, top_p)
        best = best.masked_fill(best.cumsum(-1) - best >= top_p, 0)
        least = best.masked_fill(best == 0, 1).amin(-1, keepdim=True)
        tied, places = masses == least, (best == least).sum(-1, keepdim=True)
        rows.masked_fill_((masses < least) | tied & (tied.cumsum(-1, dtype=torch.int32) > places), MASKED)
        kept.append(best.sum(-1).log())
    return torch.cat(kept)


def _likeliest(masses: Tensor, top_p: float) -> Tensor:
    """Most nuclei are small, so a CPU widens its search instead of sorting. A graph cannot look at a result."""
    count = 64 if masses.is_cpu else masses.shape[1]
    while True:
        best = masses.topk(min(count, masses.shape[1])).values
        if count >= masses.shape[1] or not bool((best.sum(-1) < top_p).any()):
            return best
        count *= 8


def draw(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For [N, V] logits, which it may overwrite, and N float64 numbers in [0, 1): tokens, and their log-probabilities.

    It finds a block first, then a token in it: sums vectorise, whereas a running sum over the vocabulary does not.
    """
    logprobs, (rows, vocabulary) = log_softmax(logits, temperature), logits.shape
    masses = functional.pad(logprobs.exp(), (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else logprobs.exp()
    blocks = masses.view(rows, -1, _BLOCK)
    block, uniforms = invert(blocks.sum(-1), uniforms)
    token, _ = invert(blocks[torch.arange(rows, device=masses.device), block[:, 0]], uniforms)
    tokens = (block * _BLOCK + token).clamp(max=vocabulary - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which each uniform falls, [N, 1], and where in that column, again uniform."""
    masses = masses.double()
    cumulative = masses.cumsum(-1)
    point = uniforms[:, None] * cumulative[:, -1:]
    column = torch.searchsorted(cumulative, point, right=True).clamp(max=masses.shape[1] - 1)
    mass = masses.gather(1, column)
    within = (point - cumulative.gather(1, column) + mass) / mass
    return column, within[:, 0].clamp(0, 1 - 1e-12)
