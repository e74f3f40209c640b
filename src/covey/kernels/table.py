"""The kernels of each operation, by device. Nothing else chooses among them.

An operation is defined by its twin, which is plain PyTorch and runs anywhere. A kernel takes the twin's arguments, and
returns the twin's result up to rounding, or None to decline them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor

from covey.kernels import attention, cuda, decoding, recurrence, twins
from covey.kernels.cpu import (
    attention as c_attention,
    decoding as c_decoding,
    flash,
    layers,
    products,
    recurrence as c_recurrence,
    softmax as c_softmax,
)

R = TypeVar("R")


class Operation(Generic[R]):
    """Runs the first kernel of its first argument's device that does not decline, and otherwise the twin."""

    def __init__(self, twin: Callable[..., R], **kernels: Sequence[Callable[..., R | None]]) -> None:
        self.twin, self.kernels = twin, kernels

    def __call__(self, first: Tensor, *others: Any) -> R:
        # Decoding comes here hundreds of times a token, and `is_cpu` builds no device object.
        for kernel in self.kernels.get("cpu" if first.is_cpu else first.device.type, ()):
            if (result := kernel(first, *others)) is not None:
                return result
        return self.twin(first, *others)


attend_tree = Operation(
    attention.attend_tree,
    cpu=[c_attention.attend_tree, flash.attend_tree],
    cuda=[cuda.kernel("attention", "attend_tree"), cuda.kernel("tree", "attend_tree")],
)
attend_block = Operation(
    attention.attend_block, cpu=[flash.attend_block], cuda=[cuda.kernel("attention", "attend_block")]
)
attend_pictures = Operation(attention.attend_pictures, cpu=[c_attention.attend_pictures])
decode = Operation(
    partial(decoding.decode, attend=attend_block), cpu=[c_decoding.decode], cuda=[cuda.kernel("decoding", "decode")]
)
convolve = Operation(recurrence.convolve, cpu=[c_recurrence.convolve])
convolve_step = Operation(
    recurrence.convolve_step, cpu=[c_recurrence.convolve_step], cuda=[cuda.kernel("recurrence", "convolve_step")]
)
scan = Operation(recurrence.scan, cpu=[c_recurrence.scan], cuda=[cuda.kernel("linear_attention", "scan")])
scan_step = Operation(recurrence.scan_step, cpu=[c_recurrence.scan_step], cuda=[cuda.kernel("recurrence", "scan_step")])
norm = Operation(twins.norm, cpu=[layers.norm], cuda=[cuda.kernel("layers", "norm")])
gate = Operation(twins.gate, cpu=[layers.gate], cuda=[cuda.kernel("layers", "gate")])
rotate = Operation(twins.rotate, cpu=[layers.rotate], cuda=[cuda.kernel("layers", "rotate")])
linear = Operation(twins.linear, cpu=[products.linear])
prepack = Operation(partial(twins.prepack, product=linear), cpu=[products.prepack, products.prepack_for_onednn])
accumulate = Operation(twins.accumulate, cpu=[layers.accumulate])
project = Operation(twins.project, cpu=[products.project])
project_backward = Operation(partial(twins.project_backward, add=accumulate), cpu=[products.project_backward])
softmax = Operation(twins.softmax, cpu=[c_softmax.softmax], cuda=[cuda.kernel("softmax", "softmax")])
truncate = Operation(twins.truncate, cuda=[cuda.kernel("nucleus", "truncate")])
draw = Operation(twins.draw, cpu=[c_softmax.draw], cuda=[cuda.kernel("draw", "draw")])
