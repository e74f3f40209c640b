"""Linear layers by `products.c`: with weights packed once for the sampler, and with gradients for training."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, starmap
from typing import Any

import torch
from torch import Tensor

from covey.kernels import twins
from covey.kernels.cpu.library import Library, library_for

_FEWEST_ROWS, _DEEPEST = 64, 4096
"""Fewer rows do not repay the packing, and a deeper panel does not stay in cache."""
_WORDS = 480
"""An output head goes in blocks of this many words, which stay in cache."""
_SMALLEST = 1 << 16
"""Weights with fewer elements gain less than a packed kernel's call costs."""
_TYPICAL_ROWS = 32
_MOST_ROWS = 256
"""With more rows, as in a prompt, the stock product is faster than oneDNN's packed one."""


class _Packed:
    def __init__(self, library: Library, weight: Tensor, bias: Tensor | None) -> None:
        self._run, self._bias = library.run, None if bias is None else bias.detach().float().contiguous()
        self._dtype, (self._width, self._depth) = weight.dtype, weight.shape
        self._sizes = self._depth // library.pair, self._width
        self._panels = torch.empty(weight.numel(), dtype=weight.dtype)
        library.run("pack", weight.contiguous(), self._panels, *self._sizes)

    def __call__(self, inputs: Tensor) -> Tensor:
        *leading, depth = inputs.shape
        if inputs.dtype != self._dtype or depth != self._depth or not inputs.is_cpu:
            raise ValueError(
                f"Expected {self._dtype} rows of {self._depth} on the CPU, got {inputs.dtype} {inputs.shape}."
            )
        outputs = inputs.new_empty((*leading, self._width))
        if rows := inputs.numel() // depth:
            self._run("multiply", inputs.contiguous(), False, self._panels, self._bias, outputs, rows, *self._sizes)
        return outputs


def prepack(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    library, (width, depth) = library_for(weight), weight.shape
    if library is None or not library.multiplies(weight.dtype) or weight.numel() < _SMALLEST:
        return None
    return None if width % (2 * library.lanes) or depth % library.pair else _Packed(library, weight, bias)


def prepack_for_onednn(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    if weight.numel() < _SMALLEST or not torch.backends.mkldnn.is_available():
        return None
    if weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        return partial(_by_onednn, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), weight, bias)
    return None


def _by_onednn(packed: Tensor, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if inputs.numel() > _MOST_ROWS * weight.shape[1]:
        return torch.nn.functional.linear(inputs, weight, bias)
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    return outputs


def _trainer_for(inputs: Tensor, weight: Tensor) -> Library | None:
    """The kernel serves where it multiplies pairs, and float32 on AMD: elsewhere PyTorch's is about as fast."""
    library, rows = library_for(inputs, weight), inputs.shape[:-1].numel()
    if (
        library is None
        or not (library.pair == 2 or (library.amd and weight.dtype == torch.float32))
        or rows < _FEWEST_ROWS
        or max(rows, *weight.shape) > _DEEPEST
        or any(size % (2 * library.lanes) for size in weight.shape)
    ):
        return None
    return library


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if (library := _trainer_for(inputs, weight)) is None:
        return None
    outputs: Tensor = _Linear.apply(inputs.contiguous(), weight, bias, library)
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, library: Library) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.library = library
        return _Packed(library, weight, bias)(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        library, (width, depth) = ctx.library, weight.shape
        flat = grad.contiguous().view(-1, width)
        by_inputs = by_weight = None
        if ctx.needs_input_grad[0]:
            by_inputs = _by_inputs(library, flat, weight).view(*grad.shape[:-1], depth)
        if ctx.needs_input_grad[1]:
            by_weight = _by_weight(library, flat, _pack_across(library, inputs.view(-1, depth)))
        return by_inputs, by_weight, flat.sum(0) if ctx.needs_input_grad[2] else None, None


def project(hidden: Tensor, weight: Tensor, logits: Tensor) -> Tensor | None:
    if (library := _trainer_for(hidden, weight[:_WORDS])) is None:
        return None
    *blocks, rest = _blocks(library, len(weight))
    for block in blocks:
        logits[:, block] = _Packed(library, weight[block], None)(hidden)
    logits[:, rest] = hidden @ weight[rest].T
    return logits


def project_backward(by_logit: Tensor, hidden: Tensor, weight: Tensor, by_weight: Tensor | None) -> Tensor | None:
    if (library := _trainer_for(hidden, weight[:_WORDS])) is None:
        return None
    *blocks, rest = _blocks(library, len(weight))
    by_rest = None if by_weight is None else by_weight[rest]
    by_hidden = twins.project_backward(by_logit[:, rest], hidden, weight[rest], by_rest, add=twins.accumulate).float()
    panels = _pack_across(library, hidden)
    for block in blocks:
        grad = by_logit[:, block].contiguous()
        by_hidden += _by_inputs(library, grad, weight[block])
        if by_weight is not None:
            by_weight[block] += _by_weight(library, grad, panels)
    return by_hidden.to(hidden.dtype)


def _blocks(library: Library, vocabulary: int) -> list[slice]:
    """The last is what fills no panel, and may be empty."""
    whole = vocabulary - vocabulary % (2 * library.lanes)
    return list(starmap(slice, pairwise([*range(0, whole, _WORDS), whole, vocabulary])))


def _by_inputs(library: Library, grad: Tensor, weight: Tensor) -> Tensor:
    result, panels = grad.new_empty(len(grad), weight.shape[1]), _pack_across(library, weight)
    library.run("multiply", grad, False, panels, None, result, len(grad), *panels.shape)
    return result


def _by_weight(library: Library, grad: Tensor, panels: Tensor) -> Tensor:
    """`panels` are the layer's inputs, packed across."""
    result = grad.new_empty(grad.shape[1], panels.shape[1])
    library.run("multiply", _pack_across(library, grad), True, panels, None, result, len(result), *panels.shape)
    return result


def _pack_across(library: Library, matrix: Tensor) -> Tensor:
    """Panels for a product that sums over the matrix's rows. Their length is that product's depth."""
    panels = torch.empty(-(-len(matrix) // library.pair), matrix.shape[1], dtype=torch.float32)
    library.run("pack_across", matrix.contiguous(), panels, *matrix.shape)
    return panels
