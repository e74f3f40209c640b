"""Stores a third fewer activations by recomputing the ones that are mere products or SiLUs of others.

Gated MLPs and RMS norms are made of such steps. Autograd already keeps their inputs for their own backward pass, which
runs after that of whatever used the result, so the result can be rebuilt for the price of one element-wise operation.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from covey.cpu.layers import Gate, Norm

_REBUILD: dict[str, Callable[[Any], Tensor]] = {
    "SiluBackward0": lambda node: silu(node._saved_self),
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "GateBackward": Gate.rebuild,
    "NormBackward": Norm.rebuild,
}


def recomputing_cheap_activations() -> AbstractContextManager[None]:
    """Surrounds a forward pass. Gradients are the same to the bit."""
    return torch.autograd.graph.saved_tensors_hooks(_store, lambda fetch: fetch())


def _store(tensor: Tensor) -> Callable[[], Tensor]:
    # A linear layer saves its input flattened, which is a view of the whole.
    whole = tensor if tensor._base is None else tensor._base
    node, shape = whole.grad_fn, tensor.shape
    if (
        node is not None
        and (rebuild := _REBUILD.get(node.name()))
        # A product keeps both factors only if both need gradients.
        and (node.name() != "MulBackward0" or all(source is not None for source, _ in node.next_functions))
        and tensor.numel() == whole.numel()
        and tensor.is_contiguous()
        and whole.is_contiguous()
        and not whole._version
    ):
        return lambda: rebuild(node).view(shape)
    kept = tensor.detach()
    return lambda: kept
