"""Attention over one block of keys, with the log-sum-exp that lets blocks be merged exactly.

Queries are [B, heads, Q, D]; keys and values are [B, key heads, K, D], where key heads divide heads.
"""

import torch
from torch import Tensor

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


def _has_cpu_kernel(query: Tensor, value: Tensor) -> bool:
    return query.device.type == "cpu" and query.shape[-1] == value.shape[-1]
