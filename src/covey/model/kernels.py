"""Attention over one block of keys, with the log-sum-exp that lets blocks be merged exactly.

Queries are [B, heads, Q, D]; keys and values are [B, key heads, K, D], where key heads divide heads.
"""

from functools import partial

import torch
from torch import Tensor

from covey.model import cuda

MASKED = -1e30
"""A finite stand-in for −∞: a fully masked row then gets no weight in a merge, where −∞ would give NaN."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool = False, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output, [B, heads, Q, D], and the float32 log-sum-exp of the scores, [B, heads, Q]."""
    if _has_cpu_kernel(query, value):
        output, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=causal, attn_mask=bias, scale=scale
        )
        return output, lse
    if query.is_cuda and not causal and has_efficient_kernel(query, key, value):
        return cuda.attend_efficiently(query, key, value, scale, bias)
    return attend_densely(query, key, value, scale, causal, bias)


def attend_densely(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool = False, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`attend` by its definition, for any device. It holds all Q × K scores."""
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), MASKED)
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def merge(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Tensor:
    """The output of attention over the keys of both blocks."""
    share = torch.sigmoid(second[1] - first[1]).unsqueeze(-1)
    return torch.lerp(first[0].to(share.dtype), second[0].to(share.dtype), share).to(first[0].dtype)


def to_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, MASKED)


def has_efficient_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.shape[1] != key.shape[1]:
        return False
    case = query.device, key.shape[1], key.shape[3], value.shape[3]
    return cuda.trusted("CUDA's decoding attention", case, query.dtype, partial(_compare_efficient, key, value))


def _compare_efficient(key: Tensor, value: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """As decoding calls it: on slices of a cache, with no bias, a bias for each row, and one for each query."""
    query = cuda.noise_like(key, 3, 5, 0)
    key, value = cuda.noise_like(key, 4, 50, 1)[:3, :, :37], cuda.noise_like(value, 4, 50, 2)[:3, :, :37]
    bias = to_bias(torch.arange(37) < torch.arange(15).view(3, 1, 5, 1) * 2 + 3, key.dtype).to(key.device)
    biases = None, bias[:, :, :1], bias
    ours = [part for bias in biases for part in cuda.attend_efficiently(query, key, value, 0.1, bias)]
    return ours, [part for bias in biases for part in attend_densely(query, key, value, 0.1, bias=bias)]


def _has_cpu_kernel(query: Tensor, value: Tensor) -> bool:
    return query.device.type == "cpu" and query.shape[-1] == value.shape[-1]
