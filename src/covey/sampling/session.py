"""Incremental decoding on the fast path."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from covey.model.network import Embedded, Network
from covey.model.pack import Pack
from covey.rollouts import Edit
from covey.sampling.attention import Extend, Prefill
from covey.sampling.cache import SharedCache
from covey.sampling.row import Feed


class Session(Protocol):
    """The model's memory of the rows in flight, each under a key of the caller's choosing."""

    def admit(self, pack: Pack, embedded: Embedded, keys: Sequence[Sequence[Hashable]]) -> Tensor:
        """Reads a pack of prompts, each with its rows' keys. Returns each prompt's next logits, [prompts, V]."""

    def advance(self, feeds: Mapping[Hashable, Feed]) -> tuple[list[Hashable], Tensor]:
        """Reads each row's feed. Returns the keys in some order, and their next logits in that order."""

    def release(self, key: Hashable) -> None: ...


class FastSession:
    """A `Session` over a `SharedCache`. `prefill` and `extend` give hidden states, for models that are not sampled."""

    def __init__(self, network: Network, cache: SharedCache) -> None:
        self.network, self.cache = network, cache

    def admit(self, pack: Pack, embedded: Embedded, keys: Sequence[Sequence[Hashable]]) -> Tensor:
        return self.network.logits(self.prefill(pack, embedded, keys)[[tree.index[-1] for tree in pack.trees]])

    def advance(self, feeds: Mapping[Hashable, Feed]) -> tuple[list[Hashable], Tensor]:
        spans, hidden = self.extend(feeds)
        if len(hidden) > len(spans):
            hidden = hidden[[span[-1] for span in spans.values()]]
        return list(spans), self.network.logits(hidden)

    def release(self, key: Hashable) -> None:
        self.cache.release(key)

    def prefill(self, pack: Pack, embedded: Embedded, keys: Sequence[Sequence[Hashable]]) -> Tensor:
        """The hidden states of the whole pack, [T, width]."""
        prompts = [
            self.cache.add(len(tree.index), int(embedded.positions[..., tree.index].max()) + 1, rows)
            for tree, rows in zip(pack.trees, keys, strict=True)
        ]
        return self.network.decode(embedded, Prefill(self.cache, pack, prompts), pack.edits)

    def extend(self, feeds: Mapping[Hashable, Feed]) -> tuple[dict[Hashable, range], Tensor]:
        """The hidden states of every position fed, [T, width], and where each row's lie in them."""
        spans: dict[Hashable, range] = {}
        tokens: list[int] = []
        positions: list[int] = []
        edits: list[Edit] = []
        for key in sorted(feeds, key=lambda key: (len(feeds[key].tokens) > 1, self.cache[key].slot)):
            feed, row = feeds[key], self.cache[key]
            if feed.restart:
                row.length = 0
            spans[key] = range(len(tokens), len(tokens) + len(feed.tokens))
            edits += [replace(edit, at=spans[key][edit.at]) for edit in feed.edits]
            tokens += feed.tokens
            first = row.prompt.next_position + row.length
            positions += range(first, first + len(feed.tokens))

        device = self.network.device
        vectors = self.network.embed_tokens(torch.tensor(tokens, device=device))
        for key, span in spans.items():
            for at, spliced in feeds[key].vectors:
                vectors[span[at] : span[at] + len(spliced)] = spliced
        rows, counts = [self.cache[key] for key in spans], [len(span) for span in spans.values()]
        self.cache.row_store.reserve(0, max(row.length + count for row, count in zip(rows, counts, strict=True)))
        embedded = Embedded(vectors, torch.tensor(positions, device=device))
        hidden = self.network.decode(embedded, Extend(self.cache, rows, counts, device), edits)
        for row, count in zip(rows, counts, strict=True):
            row.length += count
        return spans, hidden
