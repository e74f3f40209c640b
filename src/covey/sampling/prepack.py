"""Weights laid out for the CPU's matrix kernels, for the length of one call of the sampler.

With few rows, a library spends much of each product repacking the weights. Decoding does the same products
hundreds of times, so it pays to pack once.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from covey.cpu.products import PackedLinear, can_pack, run_linear
from covey.model.network import Network

_SMALLEST = 1 << 16
"""Weights with fewer elements gain less than a packed kernel's call costs."""
_TYPICAL_ROWS = 32
_MOST_ROWS = 256
"""With more rows, as in a prompt, the stock product is faster than oneDNN's packed one."""


@contextmanager
def prepacked(network: Network) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in [*network.decoder.modules(), network.stock.get_output_embeddings()]:
            if type(layer) is not nn.Linear:
                continue
            own = vars(layer).get("forward")
            if (own is None or getattr(own, "func", None) is run_linear) and (product := _pack(layer)):
                layer.forward = product  # type: ignore[method-assign,assignment]
                undo.callback(setattr, layer, "forward", own) if own else undo.callback(delattr, layer, "forward")
        yield


def _pack(layer: nn.Linear) -> Callable[[Tensor], Tensor] | None:
    weight = layer.weight.detach()
    if not weight.is_cpu or weight.numel() < _SMALLEST:
        return None
    if can_pack(weight):
        return PackedLinear(weight, layer.bias)
    if not torch.backends.mkldnn.is_available():
        return None
    if weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        return partial(_by_onednn, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), weight, layer.bias)
    return None


def _by_onednn(packed: Tensor, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if inputs.numel() > _MOST_ROWS * weight.shape[1]:
        return linear(inputs, weight, bias)
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    return outputs
