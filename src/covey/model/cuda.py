"""CUDA's attention kernels. Each is used only after it has matched the portable code on this very device."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

log = logging.getLogger(__name__)

_TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01}
_BIAS_ALIGNMENT = 16
_verdicts: dict[Hashable, bool] = {}

Comparison = Callable[[], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""Computes the same tensors with the kernel and with the portable code."""


def trusted(name: str, case: Hashable, dtype: torch.dtype, compare: Comparison) -> bool:
    """Whether a kernel may serve this case. The first call, in the start-up probe or the first step, decides."""
    if (name, case, dtype) not in _verdicts:
        # These hooks hide the trial from a checkpointed layer around it, which counts the tensors that are saved.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            fault = find_fault(compare, dtype)
        _verdicts[name, case, dtype] = fault is None
        if fault:
            log.warning("%s is not used, because %s. The portable code runs instead.", name, fault)
        else:
            log.info("%s matches the portable code, and is used.", name)
    return _verdicts[name, case, dtype]


def find_fault(compare: Comparison, dtype: torch.dtype) -> str | None:
    try:
        pairs = list(zip(*compare(), strict=True))
        if any(ours.shape != theirs.shape for ours, theirs in pairs):
            return "its result has another shape"
        error = float(torch.stack([relative_error(ours, theirs) for ours, theirs in pairs]).max())
    except Exception as failure:  # A kernel may be missing, or refuse the shape or the card, each in its own way.
        return describe_failure(failure)
    return None if error <= _TOLERANCE.get(dtype, 1e-3) else f"its result is off by {error:.1%}"


def describe_failure(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"it fails ({type(error).__name__}: {first_line})"


def relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    difference: Tensor = ours.detach().float() - theirs.detach().float()
    return difference.square().sum().sqrt() / theirs.detach().float().square().sum().sqrt()


def noise_like(tensor: Tensor, batch: int, length: int, seed: int) -> Tensor:
    """Random [batch, heads, length, D], from a generator of its own so that the run's draws do not move."""
    values = torch.randn(batch, tensor.shape[1], length, tensor.shape[3], generator=torch.Generator().manual_seed(seed))
    return values.to(tensor)


def attend_efficiently(
    query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The memory-efficient kernel, for equal numbers of query and key heads. It pads the log-sum-exp to 32 queries."""
    if bias is not None:
        keys = bias.shape[-1]
        bias = pad(bias, (0, -keys % _BIAS_ALIGNMENT))[..., :keys].expand(*query.shape[:3], keys)
    output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, scale=scale)
    return output, lse[..., : query.shape[2]]


class Runs:
    """Consecutive runs of queries, each the causal end of its own list of keys: one variable-length kernel call."""

    def __init__(self, counts: Sequence[int], contexts: Sequence[Tensor]) -> None:
        self._keys = torch.cat(list(contexts))
        lengths = counts, [len(context) for context in contexts]
        self._bounds = [torch.tensor([0, *accumulate(n)], dtype=torch.int32, device=self._keys.device) for n in lengths]
        self._longest = [max(n) for n in lengths]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:
            options["enable_gqa"] = True
        seen = key.index_select(0, self._keys), value.index_select(0, self._keys)
        arguments: list[Any] = [query.contiguous(), *seen, *self._bounds, *self._longest]
        output = varlen_attn(*arguments, **options)
        assert isinstance(output, Tensor)
        return output[None]
