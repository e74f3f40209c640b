"""Keys and values for decoding: one copy of each prompt's, and each row's own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False)
class CachedPrompt:
    slot: int
    length: int
    next_position: int
    """The position id of the first token after it."""
    users: int


@dataclass(eq=False)
class CachedRow:
    slot: int
    prompt: CachedPrompt
    length: int = 0


class Store:
    """A preallocated [slots, key heads, capacity, D] pair for each layer, made when the layer first writes."""

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots, self.capacity = slots, capacity
        self.layers: list[tuple[Tensor, Tensor]] = []

    def layer(self, number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """`key` and `value` are [1, key heads, T, D] examples of what it will hold."""
        if number == len(self.layers):
            self.layers.append((self._allocate(key), self._allocate(value)))
        return self.layers[number]

    def reserve(self, slots: int, capacity: int) -> None:
        """Grows if it must, as when a tool's result outruns the length that was planned."""
        if slots <= self.slots and capacity <= self.capacity:
            return
        old_slots, old_capacity = self.slots, self.capacity
        self.slots = max(slots, old_slots)
        self.capacity = max(capacity, old_capacity * 3 // 2) if capacity > old_capacity else old_capacity
        for number, old in enumerate(self.layers):
            self.layers[number] = self._allocate(old[0]), self._allocate(old[1])
            for grown, kept in zip(self.layers[number], old, strict=True):
                grown[:old_slots, :, :old_capacity] = kept

    def move(self, source: int, target: int, length: int) -> None:
        for pair in self.layers:
            for tensor in pair:
                tensor[target, :, :length] = tensor[source, :, :length]

    def _allocate(self, like: Tensor) -> Tensor:
        # Masked cells are multiplied by zero, so they must be finite.
        return torch.zeros(
            self.slots, like.shape[1], self.capacity, like.shape[3], dtype=like.dtype, device=like.device
        )


class SharedCache:
    """Live rows and prompts fill the first slots of their stores, so attention reads one dense slice of each."""

    def __init__(self, prompts: Store, rows: Store) -> None:
        self.prompt_store, self.row_store = prompts, rows
        self.prompts: list[CachedPrompt] = []
        self.rows: list[CachedRow] = []
        self._by_key: dict[Hashable, CachedRow] = {}

    def __getitem__(self, key: Hashable) -> CachedRow:
        return self._by_key[key]

    def add(self, length: int, next_position: int, keys: Sequence[Hashable]) -> CachedPrompt:
        """Makes room for a prompt, and for a row under each of `keys`."""
        prompt = CachedPrompt(len(self.prompts), length, next_position, len(keys))
        self.prompts.append(prompt)
        for key in keys:
            self._by_key[key] = CachedRow(len(self.rows), prompt)
            self.rows.append(self._by_key[key])
        self.prompt_store.reserve(len(self.prompts), length)
        self.row_store.reserve(len(self.rows), 1)
        return prompt

    def release(self, key: Hashable) -> None:
        """Frees a row, and its prompt if no other row uses that. The last slot moves into each gap."""
        row = self._by_key.pop(key)
        last_row = self.rows.pop()
        if last_row is not row:
            self.row_store.move(last_row.slot, row.slot, last_row.length)
            self.rows[row.slot], last_row.slot = last_row, row.slot
        prompt = row.prompt
        prompt.users -= 1
        if not prompt.users and (last := self.prompts.pop()) is not prompt:
            self.prompt_store.move(last.slot, prompt.slot, last.length)
            self.prompts[prompt.slot], last.slot = last, prompt.slot
