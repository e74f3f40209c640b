"""Keys and values for decoding, in pages: one copy of each prompt's, and each row's own."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey.kernels.paging import Fed, Pages
from covey.sampling.recurrent import StateCache

PAGE = 64
"""Positions in a page."""
GROWTH = 1.5
_LARGE = 1 << 30


def count_pages(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Entry:
    """A prompt or a row. It keeps its slot from `PagedCache.add` until it is released, even when it has no pages."""

    slot: int
    length: int = 0
    pages: list[int] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class CachedPrompt(Entry):
    next_position: int
    """The position id of the first token after it."""
    users: int


@dataclass(eq=False, kw_only=True)
class CachedRow(Entry):
    """At length 0 it is its prompt and nothing more: when it is new, has restarted or has been put back."""

    prompt: CachedPrompt


class _Numbers:
    """Hands out slots or pages. It begins at 1, since 0 is spare."""

    def __init__(self) -> None:
        self.end = 1
        self.free: list[int] = []

    def take(self) -> int:
        if self.free:
            return self.free.pop()
        self.end += 1
        return self.end - 1


class PagedCache:
    """Its tensors grow with the pages in use, so a high limit on length costs nothing until a response reaches it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.layers: list[Pages] = []
        """In the order in which they attend. One that reuses an earlier layer's keys has that layer's pages."""
        self.states = StateCache(device)
        self._first_seen: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor]]] = []
        self.clear()

    def clear(self) -> None:
        """Forgets every row and frees the pages. What a graph holds, each layer's `addresses`, stays."""
        self.most_tokens: int | None = None
        """Growth stops here, unless more pages than this are in use."""
        self._rows: dict[Hashable, CachedRow] = {}
        self._slots, self._pages = _Numbers(), _Numbers()
        self._news: dict[tuple[int, int], int] = {}
        """Cells of the table that have yet to be written."""
        self._size = 0
        self.states.clear()
        self._table = torch.zeros(1, 1, dtype=torch.int32, device=self.device)
        self._resize(1)

    def __getitem__(self, key: Hashable) -> CachedRow:
        return self._rows[key]

    @property
    def token_bytes(self) -> int:
        """Known once a pass has run."""
        return sum(store[0].nbytes for pages in self._distinct() for store in pages[:2]) // PAGE

    def add(self, length: int, next_position: int, keys: Sequence[Hashable]) -> CachedPrompt:
        """Makes room for a prompt, and gives a slot to a row under each of `keys`."""
        prompt = CachedPrompt(self._slots.take(), next_position=next_position, users=len(keys))
        self._set_length(prompt, length)
        for key in keys:
            self._rows[key] = CachedRow(self._slots.take(), prompt=prompt)
        return prompt

    def extend(self, row: CachedRow, count: int) -> Fed:
        """Makes room for further positions, which the next pass must write."""
        fed = Fed(count, row.slot, row.length, row.prompt.slot, row.prompt.length)
        if not row.length:
            self.states.fork(row.slot, row.prompt.slot)
        self._set_length(row, row.length + count)
        return fed

    def extend_each(self, keys: Sequence[Hashable]) -> NDArray[np.int64]:
        """Makes room for one further position in each row. Returns the rows' `Fed` as columns, but for the first,
        which holds the new position's id."""
        numbers: list[int] = []
        for row in map(self._rows.__getitem__, keys):
            prompt, length = row.prompt, row.length
            numbers += prompt.next_position + length, row.slot, length, prompt.slot, prompt.length
            if length % PAGE:
                row.length = length + 1
            else:
                self.extend(row, 1)
        return np.fromiter(numbers, np.int64, len(numbers)).reshape(len(keys), -1).T

    def forget(self, key: Hashable, count: int | None = None) -> None:
        """Drops a row's last `count` positions, or all that follow its prompt.

        A recurrent state can give back only the one position of a recorded step.
        """
        row = self._rows[key]
        if count and self.states.layers:
            assert count == 1
            self.states.undo(row.slot)
        self._set_length(row, 0 if count is None else row.length - count)

    def release(self, key: Hashable) -> None:
        """Frees a row, and its prompt if no other row uses that."""
        row = self._rows.pop(key)
        row.prompt.users -= 1
        self.states.release(row.slot)
        for entry in [row] if row.prompt.users else [row, row.prompt]:
            self._set_length(entry, 0)
            self._slots.free.append(entry.slot)

    def prepare(self) -> None:
        """Brings the tensors up to date with the pages that were handed out. It precedes every pass."""
        self.states.prepare(self._slots.end)
        if not self._news:
            return
        slots, numbers = zip(*self._news, strict=True)
        shape = self._table.shape
        extra = [2 * (n + 1) - has if n >= has else 0 for n, has in zip((max(slots), max(numbers)), shape, strict=True)]
        if any(extra):
            self._table = torch.nn.functional.pad(self._table, (0, extra[1], 0, extra[0]))
        if any(extra) or self._pages.end > self._size:
            self._resize(self._next_size())
        news = staged(torch.tensor([slots, numbers, tuple(self._news.values())], dtype=torch.int32), self.device)
        news = news.to(self.device, non_blocking=True)
        self._table[news[0], news[1]] = news[2]
        self._news.clear()

    def layer(self, number: int, key: Tensor, value: Tensor) -> Pages:
        """`key` and `value` are the layer's own, [1, key heads, T, D]. The first pass gives the pages their shape."""
        if number == len(self.layers):
            for pages, (earlier_key, earlier_value) in zip(self.layers, self._first_seen, strict=True):
                if earlier_key() is key and earlier_value() is value:
                    self.layers.append(pages)
                    break
            else:
                keys, values = (new.new_empty(self._size, new.shape[1], PAGE, new.shape[3]) for new in (key, value))
                self.layers.append(Pages(keys, values, self._table, key.new_empty(4, dtype=torch.int64)).locate())
            self._first_seen.append((weakref.ref(key), weakref.ref(value)))
        return self.layers[number]

    def _set_length(self, entry: Entry, length: int) -> None:
        entry.length, pages, count = length, entry.pages, count_pages(length)
        while len(pages) > count:
            self._pages.free.append(pages.pop())
        while len(pages) < count:
            pages.append(self._pages.take())
            self._news[entry.slot, len(pages) - 1] = pages[-1]

    def _next_size(self) -> int:
        needed, most = self._pages.end, self.most_tokens and 1 + count_pages(self.most_tokens)
        if needed <= self._size:
            return self._size
        if most and needed > most:
            return needed + needed // 32
        return min(int(GROWTH * needed), most or 2 * needed)

    def _resize(self, size: int) -> None:
        """A layer at a time, so that the old pages and the new never exist together in full."""
        kept, self._size = min(size, self._size), size
        for number in range(len(self.layers)):
            old = self.layers[number]
            if len(old.keys) == size and old.table is self._table:
                continue
            keys, values = (_resized(store, size, kept) for store in old[:2])
            new = Pages(keys, values, self._table, old.addresses).locate()
            self.layers = [new if pages is old else pages for pages in self.layers]
        if self.device.type == "cuda" and size * PAGE * self.token_bytes > _LARGE:
            torch.cuda.empty_cache()  # The outgrown blocks would otherwise crowd out what CUDA itself allocates.

    def _distinct(self) -> list[Pages]:
        return list({id(pages): pages for pages in self.layers}.values())


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor that `device` can fetch without the host waiting for it."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def _resized(store: Tensor, size: int, kept: int) -> Tensor:
    if len(store) == size:
        return store
    new = store.new_empty(size, *store.shape[1:])
    new[:kept] = store[:kept]
    return new
