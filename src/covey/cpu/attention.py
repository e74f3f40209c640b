"""Shared-prompt attention by `attention.c`. Tensors come as [1, heads, T, D], and leave as [1, T, heads, D]."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.cpu.library import Library, library_for

_QUERIES, _WIDEST = 48, 256
"""As in `tiles.h`."""
_NO_WINDOW = 1 << 30
_MOST_PARTS = 8


class Span(NamedTuple):
    start: int
    stop: int
    depth: int
    parent: int
    """The span that it continues, or −1."""


class Fed(NamedTuple):
    number: int
    slot: int
    length: int
    """Of its row, before it."""
    prompt_slot: int
    prompt_length: int


class _Shape(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_ssize_t) for name in ("heads", "key_heads", "width", "window", "causal")),
        ("scale", ctypes.c_float),
    )


def attention_library(query: Tensor, key: Tensor, value: Tensor) -> Library | None:
    library, width = library_for(query, key, value), query.shape[3]
    fits = width == key.shape[3] == value.shape[3] <= _WIDEST and key.shape[1] == value.shape[1]
    return library if library and fits and width % library.lanes == 0 else None


class Tree:
    """A pack, whose positions attend within their span and to all of its ancestors."""

    def __init__(self, spans: Sequence[Span], causal: bool = True) -> None:
        self._spans, self._causal = spans, causal
        self.spans = torch.tensor(spans, dtype=torch.int64)
        self._pieces: dict[int, Tensor] = {}

    def attend(self, library: Library, tensors: Sequence[Tensor], scale: float, window: int | None) -> Tensor:
        query, key, value = map(_by_position, tensors)
        fold = query.shape[1] // key.shape[1]
        if fold not in self._pieces:
            sizes = [(span.stop - span.start) * fold for span in self._spans]
            pieces = [(number, first) for number, size in enumerate(sizes) for first in range(0, size, _QUERIES)]
            self._pieces[fold] = torch.tensor(pieces, dtype=torch.int64)
        layout = self.spans, self._pieces[fold], len(self._pieces[fold])
        shape = _shape(query, key, scale, window, self._causal)
        output: Tensor = _Attend.apply(query, key, value, library, layout, shape)
        return output[None]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, library: Library, layout: tuple[Any, ...], shape: Any
    ) -> Tensor:
        output, lse = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        library.run("attend", query, key, value, output, lse, *layout, shape)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.library, ctx.layout, ctx.shape = library, layout, shape
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, *_ = saved = ctx.saved_tensors
        positions, key_heads, width = key.shape
        # Enough parts for the threads to share key heads × parts evenly.
        parts = min(torch.get_num_threads() // math.gcd(torch.get_num_threads(), key_heads), _MOST_PARTS)
        by_query, sums = (
            torch.empty_like(query),
            torch.zeros(2, parts, key_heads, positions, width, dtype=torch.float32),
        )
        arguments = *saved, grad.contiguous(), by_query, *sums, *ctx.layout, parts, positions, ctx.shape
        ctx.library.run("attend_backward", *arguments)
        by_key, by_value = sums.sum(1).transpose(1, 2).to(key.dtype, memory_format=torch.contiguous_format)
        return by_query, by_key, by_value, None, None, None


class Step:
    """New positions of rows, which attend to their prompt's cache and to their own."""

    def __init__(self, fed: Sequence[Fed]) -> None:
        fed = sorted(fed, key=lambda own: (own.prompt_slot, own.number))
        groups, rows = _bounds(own.prompt_slot for own in fed), _bounds(own.slot for own in fed)
        self._layout = torch.tensor(fed), groups, len(groups) - 1, rows, len(rows) - 1

    def attend(
        self,
        library: Library,
        tensors: Sequence[Tensor],
        shared: tuple[Tensor, Tensor],
        own: tuple[Tensor, Tensor],
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Also writes the new keys and values to `own`, which must have room."""
        query, key, value = map(_by_position, tensors)
        rows, heads, width = query.shape
        output, parked = (
            query.new_empty(1, rows, heads, width),
            torch.empty(rows, heads, width + 2, dtype=torch.float32),
        )
        caches = *shared, shared[0].shape[2], *own, own[0].shape[2]
        library.run(
            "decode", query, key, value, output, parked, *caches, *self._layout, _shape(query, key, scale, window)
        )
        return output


def _bounds(keys: Iterable[int]) -> Tensor:
    """Where each run of equal keys begins, and where the last ends."""
    return torch.tensor([0, *accumulate(len(list(run)) for _, run in groupby(keys))])


def _by_position(tensor: Tensor) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1).contiguous()


def _shape(query: Tensor, key: Tensor, scale: float, window: int | None, causal: bool = True) -> Any:
    return _pointer(query.shape[1], *key.shape[1:], min(window or _NO_WINDOW, _NO_WINDOW), causal, scale)


@cache
def _pointer(*fields: float) -> Any:
    return ctypes.pointer(_Shape(*fields))
