"""Float32 totals of narrow tensors, by `sums.c`."""

import torch
from torch import Tensor

from covey.cpu.library import library_for


def accumulate(totals: Tensor, terms: Tensor) -> Tensor:
    """`totals.add_(terms)`, on any device and outside autograd."""
    library = library_for(terms)
    alike = totals.shape == terms.shape and totals.is_contiguous() and terms.is_contiguous()
    if not (library and alike and totals.is_cpu and totals.dtype == torch.float32) or terms.numel() % library.lanes:
        return totals.add_(terms)
    library.run("accumulate", totals, terms, terms.numel())
    return totals
