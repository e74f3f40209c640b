"""Attention that fills and reads a `SharedCache`. Each object serves one forward pass, layer after layer."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from covey.cpu import attention as compiled
from covey.model.attention import PackAttention
from covey.model.kernels import attend, merge, to_bias
from covey.model.pack import Pack
from covey.sampling.cache import CachedPrompt, CachedRow, SharedCache


class Prefill:
    """A pack of prompts attends as it does in training, and leaves its keys and values in the cache."""

    def __init__(self, cache: SharedCache, pack: Pack, prompts: Sequence[CachedPrompt]) -> None:
        self._cache, self._attention, self._layer = cache, PackAttention(pack), count()
        cells = [
            (prompt.slot, position, source)
            for prompt, tree in zip(prompts, pack.trees, strict=True)
            for position, source in enumerate(tree.index)
        ]
        self._slots, self._positions, self._sources = torch.tensor(cells, device=pack.device).unbind(1)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        stored = self._cache.prompt_store.layer(next(self._layer), key, value)
        for store, new in zip(stored, (key, value), strict=True):
            store[self._slots, :, self._positions] = new[0].transpose(0, 1)[self._sources]
        return self._attention(query, key, value, scale, window)


class Extend:
    """Rows read further positions. Those with one must come first.

    Without the compiled kernel, those run as a batch, and longer runs follow one by one.
    """

    def __init__(self, cache: SharedCache, rows: Sequence[CachedRow], counts: Sequence[int], device: torch.device):
        self._cache, self._layer, self._device = cache, count(), device
        self._rows, self._counts = rows, counts
        self._single = sum(number == 1 for number in counts)
        self._runs = list(zip(rows[self._single :], counts[self._single :], strict=True))

    @cached_property
    def _compiled(self) -> compiled.Step:
        places = [
            (row.slot, row.length + at, row.prompt.slot, row.prompt.length)
            for row, number in zip(self._rows, self._counts, strict=True)
            for at in range(number)
        ]
        return compiled.Step([compiled.Fed(number, *place) for number, place in enumerate(places)])

    @cached_property
    def _step(self) -> "_Step | None":
        return _Step(self._cache, self._rows[: self._single], self._device) if self._single else None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        layer = next(self._layer)
        shared, own = self._cache.prompt_store.layers[layer], self._cache.row_store.layer(layer, key, value)
        if (library := compiled.attention_library(query, key, value)) and shared[0].dtype == own[0].dtype == key.dtype:
            return self._compiled.attend(library, (query, key, value), shared, own, scale, window)
        if self._step and not self._runs:
            return self._step.attend(query, key, value, shared, own, scale, window)
        outputs, start = [], self._single
        if self._step:
            first = query[:, :, :start], key[:, :, :start], value[:, :, :start]
            outputs.append(self._step.attend(*first, shared, own, scale, window))
        for row, number in self._runs:
            run, start = slice(start, start + number), start + number
            seen = []
            for before, store, new in zip(shared, own, (key, value), strict=True):
                store[row.slot, :, row.length : row.length + number] = new[0, :, run]
                parts = before[row.prompt.slot, :, : row.prompt.length], store[row.slot, :, : row.length + number]
                seen.append(torch.cat(parts, 1)[None])
            offset = row.prompt.length + row.length
            mask = query.new_ones(number, offset + number, dtype=torch.bool).tril(offset)
            mask = mask.triu(offset - window + 1) if window else mask
            output = scaled_dot_product_attention(
                query[:, :, run], seen[0], seen[1], mask, scale=scale, enable_gqa=True
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)


class FixedExtend:
    """One position for each of the first slots, in shapes that its contents cannot change, as a CUDA graph needs."""

    def __init__(self, cache: SharedCache, places: Tensor, grid: tuple[int, int], width: int) -> None:
        self._cache, self._layer = cache, count()
        self._step = _FixedStep(places, grid, width, cache.prompt_store.capacity)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        layer = next(self._layer)
        shared, own = self._cache.prompt_store.layers[layer], self._cache.row_store.layer(layer, key, value)
        return self._step.attend(query, key, value, shared, own, scale, window)


class _Step:
    """One position for each of M rows, in slot order.

    A group's queries meet its prompt's keys in one matrix product, each row meets its own, and the two merge by
    log-sum-exp. Query heads that share a key head are folded into the query length, so keys are never repeated.
    """

    def __init__(self, cache: SharedCache, rows: Sequence[CachedRow], device: torch.device) -> None:
        members: Counter[int] = Counter()
        places = []
        for row in rows:
            places.append((row.slot, row.length, row.prompt.slot, members[row.prompt.slot], row.prompt.length))
            members[row.prompt.slot] += 1
        self._slots, self._lengths, self._groups, self._members, self._prompt_lengths = torch.tensor(
            places, device=device
        ).unbind(1)
        self._own_width = max(row.length for row in rows) + 1
        self._shared_width = max(row.prompt.length for row in rows)
        self._own_even = all(row.length + 1 == self._own_width for row in rows)
        self._shared_even = all(row.prompt.length == self._shared_width for row in rows)

        # Each cell of these grids names the row whose query it holds. An idle cell borrows row 0 and is discarded.
        order = torch.arange(len(rows), device=device)
        self._own_grid = order.new_zeros(rows[-1].slot + 1).index_put_((self._slots,), order)
        self._shared_grid = order.new_zeros(max(members) + 1, max(members.values()))
        self._shared_grid[self._groups, self._members] = order
        self._dense = len(self._own_grid) == len(rows)
        self._biases: dict[int | None, tuple[Tensor | None, Tensor | None]] = {}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        shared: tuple[Tensor, Tensor],
        own: tuple[Tensor, Tensor],
        scale: float,
        window: int | None,
    ) -> Tensor:
        own[0][self._slots, :, self._lengths] = key[0].transpose(0, 1)
        own[1][self._slots, :, self._lengths] = value[0].transpose(0, 1)
        query = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))  # [M, key heads, fold, D]
        fold = query.shape[2]
        if window not in self._biases:
            self._biases[window] = self._make_biases(window, fold, query.dtype)
        own_bias, shared_bias = self._biases[window]

        live, width = len(self._own_grid), self._own_width
        queries = query if self._dense else query[self._own_grid]
        mine = attend(queries, own[0][:live, :, :width], own[1][:live, :, :width], scale, bias=own_bias)
        if not self._dense:
            mine = mine[0][self._slots], mine[1][self._slots]

        live, width = len(self._shared_grid), self._shared_width
        queries = query[self._shared_grid].transpose(1, 2).flatten(2, 3)  # [prompts, key heads, members · fold, D]
        ours = attend(queries, shared[0][:live, :, :width], shared[1][:live, :, :width], scale, bias=shared_bias)
        output, lse = (part.unflatten(2, (-1, fold))[self._groups, :, self._members] for part in ours)
        return merge(mine, (output, lse)).flatten(1, 2)[None]

    def _make_biases(self, window: int | None, fold: int, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
        own = shared = None
        if window or not self._own_even:
            distance = self._lengths[:, None] - torch.arange(self._own_width, device=self._slots.device)
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            own = to_bias(visible, dtype)[self._own_grid, None, None]
        if window or not self._shared_even:
            before = self._prompt_lengths[:, None] - torch.arange(self._shared_width, device=self._slots.device)
            visible = (before > 0) & (before + self._lengths[:, None] < window) if window else before > 0
            shared = to_bias(visible, dtype)[self._shared_grid].repeat_interleave(fold, 1)[:, None]
        return own, shared


class _FixedStep(_Step):
    """`places` is [4, slots]: each row's length, its prompt's slot, its place in the group and its prompt's length."""

    def __init__(self, places: Tensor, grid: tuple[int, int], own_width: int, shared_width: int) -> None:
        self._lengths, self._groups, self._members, self._prompt_lengths = places
        self._slots = self._own_grid = torch.arange(places.shape[1], device=places.device)
        self._shared_grid = places.new_zeros(grid).index_put_((self._groups, self._members), self._slots)
        self._own_width, self._shared_width = own_width, shared_width
        self._own_even = self._shared_even = False
        self._dense = True
        self._biases = {}
