"""Top-p without a sort: one launch finds each row's least kept logit by bisection, and masks what lies below it."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels import twins
from covey.kernels.attention import MASKED
from covey.kernels.cuda.trust import noise, trusted

_BLOCK = 4096


def truncate(logits: Tensor, temperature: float, top_p: float) -> Tensor | None:
    def compare() -> Any:
        """A few tokens hold nearly all the mass, and the cut falls between two that are equal."""
        [ours] = noise(logits, (4, size))
        ours[:, :: max(1, size // 3)] = 25
        ours[:, 0] = 26
        theirs = ours.clone()
        shares = _truncate(ours, 0.7, 0.72), twins.truncate(theirs, 0.7, 0.72)
        return [shares[0], ours > MASKED / 2], [shares[1], theirs > MASKED / 2]

    size = logits.shape[1]
    if logits.itemsize > 4 or not logits.is_contiguous():
        return None
    if not trusted("CUDA's top-p", (logits.device, size), logits.dtype, compare):
        return None
    return _truncate(logits, temperature, top_p)


def _truncate(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    rows, size = logits.shape
    shares, negligible = logits.new_empty(rows, dtype=torch.float32), math.log((1 - top_p) / size)
    _truncate_rows[(rows,)](logits, shares, 1 / temperature, top_p, negligible, MASKED, size, _BLOCK, num_warps=16)
    return shares


@triton.jit
def _load(logits, at, SIZE: tl.constexpr):
    return tl.load(logits + at, at < SIZE, other=-float("inf")).to(tl.float32)


@triton.jit
def _split(logits, middle, most, scale, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The weight of the logits from `middle` up, the least of those, and the largest of the others."""
    weights = tl.zeros((BLOCK,), tl.float32)
    least, largest = weights + float("inf"), weights - float("inf")
    for at in tl.range(0, SIZE, BLOCK, num_stages=3):
        values = _load(logits, at + tl.arange(0, BLOCK), SIZE)
        weights += tl.where(values >= middle, tl.exp((values - most) * scale), 0.0)
        least = tl.where(values >= middle, tl.minimum(least, values), least)
        largest = tl.where(values < middle, tl.maximum(largest, values), largest)
    return tl.sum(weights, 0), tl.min(least, 0), tl.max(largest, 0)


@triton.jit
def _truncate_rows(logits, shares, scale, top_p, negligible, masked, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Tokens whose log-probability is below `negligible` hold less than 1 − `top_p` between them."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * SIZE
    _, _, most = _split(logits, float("inf"), 0.0, scale, SIZE, BLOCK)
    total, _, _ = _split(logits, -float("inf"), most, scale, SIZE, BLOCK)

    # The least kept logit lies from `low` to `high`, and those above `high` weigh `above`. The likeliest weighs 1.
    wanted, high, above = top_p * total, most, total * 0
    low = tl.where(wanted <= 1, most, most + (negligible + tl.log(total)) / scale)
    while low < high:
        middle = (low + high) / 2
        weight, least, largest = _split(logits, tl.where(middle > low, middle, high), most, scale, SIZE, BLOCK)
        low = tl.where(weight >= wanted, least, low)
        high = tl.where(weight >= wanted, high, largest)
        above = tl.where(weight >= wanted, above, weight)

    kept, earlier = tl.zeros((BLOCK,), tl.float32), total * 0
    for first in tl.range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        values = _load(logits, at, SIZE)
        weights, tied = tl.exp((values - most) * scale), (values == high).to(tl.float32)
        full = (earlier + tl.cumsum(tied, 0) - 1) * weights >= wanted - above
        dropped = (values < high) | ((values == high) & full)
        tl.store(logits + at, masked, dropped & (at < SIZE))
        kept += tl.where(dropped, 0.0, weights)
        earlier += tl.sum(tied, 0)
    tl.store(shares + row, tl.log(tl.sum(kept, 0) / total))
