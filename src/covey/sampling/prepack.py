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
            if _is_plain_linear(layer) and (product := _pack(layer)):
                own = vars(layer).get("forward")
                undo.callback(partial(setattr, layer, "forward", own) if own else partial(delattr, layer, "forward"))
                layer.forward = product
        yield


def _is_plain_linear(layer: nn.Module) -> bool:
    patch = vars(layer).get("forward")
    return type(layer) is nn.Linear and (patch is None or getattr(patch, "func", None) is run_linear)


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
