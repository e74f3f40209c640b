"""A linear layer whose weights are packed once, by `products.c`."""

import torch
from torch import Tensor

from covey.cpu.library import library_for


class PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` must pass `can_pack`."""
        library = library_for(weight)
        assert library is not None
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
            self._run("multiply", inputs.contiguous(), self._panels, self._bias, outputs, rows, *self._sizes)
        return outputs


def can_pack(weight: Tensor) -> bool:
    library, (width, depth) = library_for(weight), weight.shape
    if library is None or not library.multiplies(weight.dtype):
        return False
    return width % (2 * library.lanes) == depth % library.pair == 0
