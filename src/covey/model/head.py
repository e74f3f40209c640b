"""The output head, in chunks and fused with the loss, so that the logits of a whole pack never exist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from covey.kernels import table
from covey.model.distribution import Distribution
from covey.model.pack import Targets
from covey.model.rescaling import Rescaling

CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 27}
"""The size of the largest logits tensor."""


class Loss(Protocol):
    """A sum over tokens, which may therefore be taken a chunk at a time."""

    @property
    def needs_preview(self) -> bool:
        """Whether it must see all log-probabilities, through `preview`, before the first chunk."""

    def preview(self, logprobs: Tensor) -> None: ...

    def __call__(self, logprobs: Tensor, entropy: Tensor, chunk: slice) -> Tensor:
        """The scalar loss of the tokens in `chunk`."""


@dataclass(frozen=True)
class Scores:
    """The log-probability of each of N choices, and the entropy there. Only `loss` carries gradient."""

    logprobs: Tensor
    entropy: Tensor
    loss: Tensor | None = None


def score_logits(logits: Tensor, targets: Targets, distribution: Distribution, loss: Loss | None) -> Scores:
    """The plain computation, by autograd, from dense [N, V] logits."""
    everything = distribution.log_softmax(logits.clone(), targets.unstoppable, targets.candidates)
    return score_choices(everything, targets.tokens, loss)


def score_choices(everything: Tensor, chosen: Tensor, loss: Loss | None) -> Scores:
    """From the log-probabilities of every option, [N, options], and the N that were chosen."""
    logprobs = everything.gather(1, chosen[:, None])[:, 0]
    entropy = -(everything.exp() * everything).sum(-1)
    if loss is not None and loss.needs_preview:
        loss.preview(logprobs.detach())
    total = None if loss is None else loss(logprobs, entropy, slice(0, len(chosen)))
    return Scores(logprobs.detach(), entropy.detach(), total)


def score_head(
    head: Any, rescaling: Rescaling, hidden: Tensor, targets: Targets, distribution: Distribution, loss: Loss | None
) -> Scores:
    """The same as `score_logits(rescaling(head(hidden)), …)`, for [N, width] hidden states."""
    # PEFT's wrappers for whole modules and for single tokens show the weight in force; its adapters show the base's.
    linear = type(head) is nn.Linear or type(head).__module__ == "peft.utils.other"
    if linear and rescaling == Rescaling():
        return score_hidden(hidden, head.weight, getattr(head, "bias", None), targets, distribution, loss)
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    projection = _Traced(lambda states: rescaling(head(states)), hidden, weights)
    return _score(projection, hidden, len(head.weight), targets, distribution, loss)


def score_hidden(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, distribution: Distribution, loss: Loss | None
) -> Scores:
    """The same as `score_logits(linear(hidden, weight, bias), …)`, for [N, width] hidden states."""
    return _score(_Linear(hidden, weight, bias), hidden, len(weight), targets, distribution, loss)


def _score(
    projection: "_Linear | _Traced",
    hidden: Tensor,
    vocabulary: int,
    targets: Targets,
    distribution: Distribution,
    loss: Loss | None,
) -> Scores:
    """Sums the head's gradients while each chunk's logits are at hand, which spares computing them twice."""
    if loss is not None and loss.needs_preview:
        loss.preview(_score(projection, hidden, vocabulary, targets, distribution, None).logprobs)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    logprobs, entropy = hidden.new_empty(len(hidden), dtype=wide), hidden.new_empty(len(hidden), dtype=wide)
    total = logprobs.new_zeros(())
    chunks = _chunks(len(hidden), vocabulary, hidden.device)
    gradients = [] if loss is None else projection.zeros(len(chunks))
    rows = max((chunk.stop - chunk.start for chunk in chunks), default=0)
    # Every chunk works in the same buffer: blocks this large, taken and freed in turn, fragment the heap.
    buffer = hidden.new_empty(rows, vocabulary)
    softmax = table.softmax(buffer, distribution.temperature)
    with torch.no_grad():
        for chunk in chunks:
            logits = buffer[: chunk.stop - chunk.start]
            projection.forward(chunk, logits, gradients)
            distribution.mask(logits, targets.unstoppable[chunk], targets.candidates[chunk])
            logprobs[chunk], entropy[chunk] = softmax.score(logits, targets.tokens[chunk])
            if loss is not None:
                value, by_logprob, by_entropy = _differentiate(loss, logprobs[chunk], entropy[chunk], chunk)
                total += value
                projection.backward(chunk, softmax.gradient(by_logprob, by_entropy), gradients)
    return Scores(logprobs, entropy, None if loss is None else _Attach.apply(total, gradients, *projection.inputs))


def _chunks(tokens: int, vocabulary: int, device: torch.device) -> list[slice]:
    """Equal chunks: a small last one would pay for a whole pass over the weights."""
    largest = max(1, CHUNK_ELEMENTS.get(device.type, CHUNK_ELEMENTS["cpu"]) // vocabulary)
    count = -(-tokens // largest)
    return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]


def _differentiate(loss: Loss, logprobs: Tensor, entropy: Tensor, chunk: slice) -> tuple[Tensor, Tensor, Tensor | None]:
    inputs = logprobs.clone().requires_grad_(), entropy.clone().requires_grad_()
    with torch.enable_grad():
        value = loss(*inputs, chunk)
    by_logprob, by_entropy = torch.autograd.grad(value, inputs, allow_unused=True)
    return value.detach(), torch.zeros_like(logprobs) if by_logprob is None else by_logprob, by_entropy


def _zeros(tensor: Tensor | None, wide: bool = True) -> Tensor | None:
    if tensor is None or not tensor.requires_grad:
        return None
    return torch.zeros_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32) if wide else None)


class _Traced:
    """Any head, such as one with an adapter or a cap, differentiated by autograd a chunk at a time."""

    def __init__(self, function: Callable[[Tensor], Tensor], hidden: Tensor, weights: Sequence[Tensor]) -> None:
        self._function, self._hidden, self._weights = function, hidden, weights
        self.inputs = (hidden, *weights)

    def zeros(self, chunks: int) -> list[Tensor | None]:
        return [_zeros(tensor) for tensor in self.inputs]

    def forward(self, chunk: slice, out: Tensor, totals: list[Tensor | None]) -> None:
        states = self._hidden[chunk].detach().requires_grad_(bool(totals))
        with torch.set_grad_enabled(bool(totals)):
            logits = self._function(states)
        out.copy_(logits)
        self._graph = [states, logits] if totals else []

    def backward(self, chunk: slice, by_logit: Tensor, totals: list[Tensor | None]) -> None:
        (states, logits), self._graph = self._graph, []
        terms = torch.autograd.grad(logits, (states, *self._weights), by_logit.to(logits.dtype), allow_unused=True)
        if totals[0] is not None:
            totals[0][chunk] = terms[0]
        for term, total in zip(terms[1:], totals[1:], strict=True):
            if term is not None:
                table.accumulate(term.contiguous(), total)


class _Linear:
    """A bare linear head, whose products write straight into the buffer and the totals."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.inputs = self._hidden, self._weight, self._bias = hidden, weight, bias

    def zeros(self, chunks: int) -> list[Tensor | None]:
        # A wide total takes a rounded product from each chunk, and is rounded itself. Up to three, that gains nothing.
        return [_zeros(self._hidden), _zeros(self._weight, wide=chunks > 3), _zeros(self._bias)]

    def forward(self, chunk: slice, out: Tensor, totals: list[Tensor | None]) -> None:
        table.project(self._hidden[chunk], self._weight, out)
        if self._bias is not None:
            out += self._bias

    def backward(self, chunk: slice, by_logit: Tensor, totals: list[Tensor | None]) -> None:
        by_hidden, by_weight, by_bias = totals
        own = table.project_backward(by_logit.to(self._weight.dtype), self._hidden[chunk], self._weight, by_weight)
        if by_hidden is not None:
            by_hidden[chunk] = own
        if by_bias is not None:
            by_bias += by_logit.sum(0, dtype=by_bias.dtype)


class _Attach(torch.autograd.Function):
    """Joins a loss whose gradients are already known to the graph of its inputs."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *inputs: Tensor | None) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (None, None, *(None if gradient is None else gradient.mul_(grad) for gradient in gradients))
