"""Weights laid out for the CPU's matrix kernels, for the length of one call of the sampler.

With few rows, a library spends much of each product repacking the weights. Decoding does the same products
hundreds of times, so it pays to pack once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from covey.model.network import Network

_SMALLEST = 1 << 16
"""Weights with fewer elements gain less than the packed kernel's call costs."""
_ROWS = 32


@contextmanager
def prepacked(network: Network) -> Iterator[None]:
    candidates = [*network.decoder.modules(), network.stock.get_output_embeddings()]
    layers = [layer for layer in candidates if type(layer) is nn.Linear and _gains(layer)]
    try:
        for layer in layers:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _ROWS)
            layer.forward = partial(_multiply, packed, layer.bias)  # type: ignore[method-assign]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _gains(layer: nn.Linear) -> bool:
    weight = layer.weight
    if weight.device.type != "cpu" or weight.numel() < _SMALLEST or "forward" in vars(layer):
        return False
    if not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def _multiply(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    return outputs
