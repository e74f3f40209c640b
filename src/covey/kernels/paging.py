"""Where decoding attention finds keys and values, in terms that no kernel owns.

Every prompt and every row has a slot: a line of the page table, which lists its pages. A row attends to its prompt's
pages and then to its own. Slot 0 and page 0 are spare, and take what idle positions write.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covey.kernels.layouts import Layout

RUN = 16
"""The most positions whose queries meet keys together."""
PLACE_FIELDS, RUN_FIELDS = 3, 6


class Unrecordable(Exception):
    """A step does something that a replay would not do again. The message completes "because …"."""


class Pages(NamedTuple):
    """One layer's cache."""

    keys: Tensor
    """[pages, key heads, page size, D]. Cells that were never written hold anything, even NaN."""
    values: Tensor
    table: Tensor
    """[slots, most pages], in int32."""
    addresses: Tensor
    """Those of the three above, and the table's width. Kernels read them here, so a graph outlives the pages."""

    def locate(self) -> Pages:
        found = [self.keys.data_ptr(), self.values.data_ptr(), self.table.data_ptr(), self.table.shape[1]]
        self.addresses.copy_(torch.tensor(found))
        return self

    def write(self, slots: Tensor, indices: Tensor, key: Tensor, value: Tensor) -> None:
        """Stores [1, key heads, T, D] as position `indices[t]` of slot `slots[t]`."""
        size = self.keys.shape[2]
        page, offset = self.table[slots, indices // size], indices % size
        self.keys[page, :, offset], self.values[page, :, offset] = key[0].transpose(0, 1), value[0].transpose(0, 1)


class Fed(NamedTuple):
    """A row that reads further positions."""

    positions: int
    slot: int
    length: int
    """Before these positions, and without the prompt."""
    prompt_slot: int
    prompt_length: int


def lay_out(rows: Sequence[Fed]) -> tuple[list[int], list[int]]:
    """The places and the runs of a step, flattened. Zeros are an idle place or run.

    A place is a new position's slot, its index there, and its depth in the sequence. A run is a few consecutive
    positions with one slot's keys: the first position, their count, the slot, the depth of its first key, its number
    of keys, and whether the slot is the positions' own. Each position is in one run of either kind, and the rows of a
    prompt share runs as far as they are neighbours.
    """
    places: list[int] = []
    shared: list[int] = []
    own: list[int] = []
    first = 0
    for positions, slot, length, prompt_slot, depth in rows:
        for index in range(length, length + positions):
            places += slot, index, depth + index
        for done in range(0, positions, RUN):
            count = min(RUN, positions - done)
            own += first, count, slot, depth, length + done + count, 1
            if shared and shared[-4] == prompt_slot and shared[-5] + count <= RUN:
                shared[-5] += count
            else:
                shared += first, count, prompt_slot, 0, depth, 0
            first += count
    return places, shared + own


def lay_out_singles(*columns: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The same for rows of one position, from the other four fields of `Fed`, as [places, 3] and [runs, 6]."""
    slots, lengths, prompt_slots, depths = columns
    first = np.arange(len(slots))
    group_start = np.maximum.accumulate(first * (np.diff(prompt_slots, prepend=0) != 0))
    starts = np.flatnonzero((first - group_start) % RUN == 0)
    zeros, ones = np.zeros_like(starts), np.ones_like(first)
    shared = starts, np.diff(starts, append=len(slots)), prompt_slots[starts], zeros, depths[starts], zeros
    own = first, ones, slots, depths, lengths + 1, ones
    return np.array([slots, lengths, depths + lengths]).T, np.concatenate([shared, own], 1).T


class Step(Layout):
    """A pass in which rows read further positions."""

    def __init__(self, places: Tensor, runs: Tensor, rows: Sequence[Fed] | None = None) -> None:
        """A step that is being recorded has no `rows`: each has one position, and only the tensors may be read."""
        super().__init__(places.device)
        self.places, self.runs, self.rows = places.view(-1, PLACE_FIELDS), runs.view(-1, RUN_FIELDS), rows
        self.single = rows is None or len(rows) == len(self.places)
        """Whether no row has more than one position."""

    @classmethod
    def of(cls, rows: Sequence[Fed], device: torch.device) -> Step:
        places, runs = (torch.tensor(numbers, device=device) for numbers in lay_out(rows))
        return cls(places, runs, rows)
