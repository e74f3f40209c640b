"""The softmax of a chunk of logits, and then, in the logits' own memory, the gradient with respect to them.

For logits z after temperature: ∂ log p(y) / ∂z = onehot(y) − p, and ∂H / ∂z = −p (log p + H).
"""

from typing import Protocol

import torch
from torch import Tensor

from covey.cpu.library import Library, library_for
from covey.model.distribution import Distribution
from covey.model.pack import Targets


class Softmax(Protocol):
    def score(self, logits: Tensor, targets: Targets, chunk: slice) -> tuple[Tensor, Tensor]:
        """From the chunk's [N, V] logits, which it may overwrite: each target's log-probability, and the entropy."""

    def gradient(self, by_logprob: Tensor, by_entropy: Tensor | None) -> Tensor:
        """Of the last chunk's logits, [N, V], given those of its scores."""


def make_softmax(buffer: Tensor, distribution: Distribution) -> Softmax:
    """`buffer` is the largest chunk's logits."""
    library = library_for(buffer)
    return CompiledSoftmax(library, distribution) if library else TorchSoftmax(buffer, distribution)


class TorchSoftmax:
    def __init__(self, buffer: Tensor, distribution: Distribution) -> None:
        self._distribution = distribution
        self._scratch = torch.empty_like(buffer, dtype=torch.promote_types(buffer.dtype, torch.float32))

    def score(self, logits: Tensor, targets: Targets, chunk: slice) -> tuple[Tensor, Tensor]:
        self._tokens = targets.tokens[chunk, None]
        self._logprobs = self._distribution.log_softmax(logits, targets.unstoppable[chunk], targets.candidates[chunk])
        self._probabilities = torch.exp(self._logprobs, out=self._scratch[: len(logits)])
        self._entropy = -(self._probabilities[:, None, :] @ self._logprobs[:, :, None])[:, 0]
        return self._logprobs.gather(1, self._tokens)[:, 0], self._entropy[:, 0]

    def gradient(self, by_logprob: Tensor, by_entropy: Tensor | None) -> Tensor:
        factor = by_logprob = by_logprob[:, None] / self._distribution.temperature
        if by_entropy is not None:
            by_entropy = by_entropy[:, None] / self._distribution.temperature
            factor = self._logprobs.add_(self._entropy).mul_(by_entropy).add_(by_logprob)
        return self._probabilities.mul_(-factor).scatter_add_(1, self._tokens, by_logprob)


class CompiledSoftmax:
    """By `softmax.c`, with no float32 copy of narrow logits."""

    def __init__(self, library: Library, distribution: Distribution) -> None:
        self._run, self._distribution, self._scale = library.run, distribution, 1 / distribution.temperature

    def score(self, logits: Tensor, targets: Targets, chunk: slice) -> tuple[Tensor, Tensor]:
        # Indexed, because `gather` and `scatter_` would copy all the narrow logits to float32.
        self._logits, self._cells = logits, (torch.arange(len(logits)), targets.tokens[chunk])
        self._distribution.mask(logits, targets.unstoppable[chunk], targets.candidates[chunk])
        self._lse, self._entropy = torch.empty(2, len(logits), dtype=torch.float32)
        self._run("softmax", logits, self._lse, self._entropy, *logits.shape, self._scale)
        self._chosen = logits[self._cells].float() * self._scale - self._lse
        return self._chosen, self._entropy

    def gradient(self, by_logprob: Tensor, by_entropy: Tensor | None) -> Tensor:
        by_logprob = by_logprob.float() * self._scale
        slope = torch.zeros_like(by_logprob) if by_entropy is None else by_entropy.float() * -self._scale
        constant = slope * self._entropy - by_logprob
        self._run("softmax_backward", self._logits, self._lse, constant, slope, *self._logits.shape, self._scale)
        # The target's own term is a small difference when it is likely, so it is taken before any rounding.
        own = by_logprob + self._chosen.exp() * (constant + slope * self._chosen)
        return self._logits.index_put_(self._cells, own.to(self._logits.dtype))
