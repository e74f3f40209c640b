"""A float32 linear layer whose weights are packed once, by `products.c`."""

import torch
from torch import Tensor

from covey.cpu.library import library_for


class PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` must pass `can_pack`."""
        library = library_for(weight)
        assert library is not None
        self._run, self._bias = library.run, None if bias is None else bias.detach().float().contiguous()
        self._width, self._depth = weight.shape
        self._panels = weight.detach().reshape(-1, 2 * library.lanes, self._depth).transpose(1, 2).contiguous()

    def __call__(self, inputs: Tensor) -> Tensor:
        *leading, depth = inputs.shape
        if inputs.dtype != torch.float32 or depth != self._depth or not inputs.is_cpu:
            raise ValueError(f"Expected float32 rows of {self._depth} on the CPU, got {inputs.dtype} {inputs.shape}.")
        outputs = inputs.new_empty((*leading, self._width))
        if rows := inputs.numel() // depth:
            self._run("multiply", inputs.contiguous(), self._panels, self._bias, outputs, rows, depth, self._width)
        return outputs


def can_pack(weight: Tensor) -> bool:
    library = library_for(weight) if weight.dtype == torch.float32 else None
    return library is not None and len(weight) % (2 * library.lanes) == 0
