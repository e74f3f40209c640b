"""Shared-prompt attention, registered with Transformers so that stock modules call it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from covey.cpu import attention as compiled
from covey.model import cuda
from covey.model.kernels import attend
from covey.model.pack import Pack
from covey.rollouts import Prompt, Rollout

IMPLEMENTATION = "covey"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi", "head_mask")
_WINDOW_QUERIES = 512


class Attention(Protocol):
    """Attends within one row of T positions: [1, heads, T, D] in, [1, T, heads, D] out."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor: ...


class UnsupportedAttention(Exception):
    """The model asks of attention something that the fast path does not compute."""


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    # The layout travels as an argument of the forward pass, so a recomputation sees the one that the first pass saw.
    attention: Attention | None = kwargs.get("covey_attention")
    if attention is None:
        raise UnsupportedAttention("its layers do not pass arguments on to attention")
    if attention_mask is not None:
        raise UnsupportedAttention("it builds its own attention mask")
    if used := [name for name in _UNSUPPORTED if kwargs.get(name) is not None]:
        raise UnsupportedAttention(f"its attention uses {used[0]}")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    return attention(query, key, value, scale, kwargs.get("sliding_window")), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


@dataclass(frozen=True)
class _Block:
    """`count` equal runs of queries side by side, each attending to its own run of keys."""

    queries: slice
    keys: slice
    causal: bool
    count: int = 1

    def cut(self, tensor: Tensor, positions: slice) -> Tensor:
        """[T, heads, …] to [count, heads, length, …], as a view."""
        return tensor[positions].view(self.count, -1, *tensor.shape[1:]).transpose(1, 2)


class PackAttention:
    """Every position of a pack attends to its ancestors and to what precedes it in its own span."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._depth = int(pack.positions.max()) + 1

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window is not None and window >= self._depth:
            window = None
        if library := compiled.attention_library(query, key, value):
            return self._tree.attend(library, (query, key, value), scale, window)
        if query.is_cuda and query.dtype.itemsize == 2 and has_varlen_kernel(query, key, value, window):
            return self.runs(query, key, value, scale, window)
        if query.device.type != "cpu" or window is not None or query.shape[-1] != value.shape[-1]:
            return self.by_span(query, key, value, scale, window)
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        output: Tensor = _BlockAttention.apply(query, key, value, scale, self._blocks)
        return output[None]

    def by_span(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """The same on any device, from public kernels. It gathers each span's keys, so ancestors' are copied."""
        outputs = []
        for queries, context in self._contexts(window):
            count = queries.stop - queries.start
            mask: Any = causal_lower_right(count, len(context))
            if window is not None:
                mask = query.new_ones(count, len(context), dtype=torch.bool)
                mask = mask.tril(len(context) - count).triu(len(context) - count - window + 1)
            seen = key.index_select(2, context), value.index_select(2, context)
            outputs.append(
                scaled_dot_product_attention(query[:, :, queries], *seen, mask, scale=scale, enable_gqa=True)
            )
        return torch.cat(outputs, 2).transpose(1, 2)

    @cached_property
    def runs(self) -> cuda.Runs:
        """`by_span` as one call of a CUDA kernel."""
        return cuda.Runs([stop - start for start, stop, _ in self._paths], [path for _, _, path in self._paths])

    def _contexts(self, window: int | None) -> Iterator[tuple[slice, Tensor]]:
        """Runs of queries, each with the positions that it may see. A window's mask stays a narrow band."""
        for start, stop, path in self._paths:
            step = _WINDOW_QUERIES if window else stop - start
            for first in range(start, stop, step):
                last = min(first + step, stop)
                end = len(path) - (stop - last)
                begin = max(0, end - (last - first) - window + 1) if window else 0
                yield slice(first, last), path[begin:end]

    @cached_property
    def _paths(self) -> list[tuple[int, int, Tensor]]:
        parents = [span for span in self._pack.spans if span.reach > span.stop]
        paths = []
        for span in self._pack.spans:
            line = [*(parent for parent in parents if parent.stop <= span.start < parent.reach), span]
            path = torch.cat([torch.arange(part.start, part.stop) for part in line])
            paths.append((span.start, span.stop, path.to(self._pack.device)))
        return paths

    @cached_property
    def _tree(self) -> compiled.Tree:
        spans: list[compiled.Span] = []
        line: list[int] = []
        for span in self._pack.spans:
            while line and self._pack.spans[line[-1]].reach <= span.start:
                line.pop()
            depth = sum(spans[parent].stop - spans[parent].start for parent in line)
            spans.append(compiled.Span(span.start, span.stop, depth, line[-1] if line else -1))
            line.append(len(spans) - 1)
        return compiled.Tree(spans)

    @cached_property
    def _blocks(self) -> list[_Block]:
        """Causal blocks first, which cover every position once; then one unmasked block for each parent."""
        own: list[_Block] = []
        length = 0
        for span in self._pack.spans:
            start, count = span.start, 1
            if span.stop - span.start == length:
                previous = own.pop()
                start, count = previous.queries.start, previous.count + 1
            length = span.stop - span.start
            own.append(_Block(slice(start, span.stop), slice(start, span.stop), True, count))
        parents = [span for span in self._pack.spans if span.reach > span.stop]
        return own + [_Block(slice(span.stop, span.reach), slice(span.start, span.stop), False) for span in parents]


def has_varlen_kernel(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> bool:
    case = query.device, query.shape[1], key.shape[1], key.shape[3], value.shape[3], bool(window)
    compare = partial(_compare_varlen, (query, key, value), 7 if window else None)
    return cuda.trusted("CUDA's variable-length attention", case, query.dtype, compare)


@torch.enable_grad()
def _compare_varlen(like: tuple[Tensor, ...], window: int | None) -> tuple[list[Tensor], list[Tensor]]:
    """Outputs and gradients, on two prompts that begin alike and have replies of unequal lengths."""
    replies = [Rollout.given([0] * length) for length in (4, 150, 21)]
    pack = Pack([(Prompt("", [0] * 9 + [n] * (70 * n)), replies) for n in (1, 2)], like[0].device)
    attention, results = PackAttention(pack), []
    inputs = [cuda.noise_like(tensor, 1, len(pack), seed).requires_grad_() for seed, tensor in enumerate(like)]
    query, key, value = inputs
    for attend_by in (attention.runs, attention.by_span):
        output = attend_by(query, key, value, 0.1, window)
        results.append([output, *torch.autograd.grad(output.float().square().sum(), inputs)])
    return results[0], results[1]


class _BlockAttention(torch.autograd.Function):
    """Flash attention block by block, merged by log-sum-exp. Tensors are [T, heads, D].

    Given the merged output and log-sum-exp, the kernel's backward pass yields exactly one block's share of the
    gradient, so no mask and no copy of the prompt's keys is needed in either direction.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, blocks: list[_Block]) -> Tensor:
        wide = torch.promote_types(query.dtype, torch.float32)
        output, lse = query.new_empty(query.shape, dtype=wide), query.new_empty(query.shape[:2], dtype=wide)
        for block in blocks:
            seen = block.cut(key, block.keys), block.cut(value, block.keys)
            part, part_lse = attend(block.cut(query, block.queries), *seen, scale, block.causal)
            so_far, so_far_lse = block.cut(output, block.queries), block.cut(lse, block.queries)
            if block.causal:
                so_far.copy_(part)
                so_far_lse.copy_(part_lse)
            else:
                so_far.lerp_(part.to(wide), torch.sigmoid(part_lse - so_far_lse).unsqueeze(-1))
                so_far_lse.copy_(torch.logaddexp(so_far_lse, part_lse))
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.scale, ctx.blocks = scale, blocks
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        grads = [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]
        for block in ctx.blocks:
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                block.cut(grad, block.queries),
                block.cut(query, block.queries),
                block.cut(key, block.keys),
                block.cut(value, block.keys),
                block.cut(output, block.queries),
                block.cut(lse, block.queries),
                0.0,
                block.causal,
                scale=ctx.scale,
            )
            for total, part, positions in zip(grads, parts, (block.queries, block.keys, block.keys), strict=True):
                if block.causal:
                    block.cut(total, positions).copy_(part)
                else:
                    block.cut(total, positions).add_(part)
        return (*grads, None, None)
