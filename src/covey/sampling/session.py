"""Incremental decoding on the fast path."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from covey.kernels.paging import Fed, Step
from covey.model.attention import Attention
from covey.model.network import Embedded, Network
from covey.model.pack import Pack
from covey.model.recurrence import Recurrence
from covey.rollouts import Edit
from covey.sampling.attention import Extend, Prefill
from covey.sampling.cache import PagedCache
from covey.sampling.recurrent import ExtendRecurrence, PrefillRecurrence
from covey.sampling.row import Feed

totals: Counter[str] = Counter()
"""What the fast path has done in this process: passes "replayed" or "eager", steps "recorded", rows "put back", and
"keys read", in which the rows of a prompt count its keys once."""


class Session(Protocol):
    """The model's memory of the rows in flight, each under a key of the caller's choosing."""

    experts: Tensor | None
    """Of a mixture: those of each position that the last call read, in the order of its pack or its result."""

    def admit(self, pack: Pack, embedded: Embedded, keys: Sequence[Sequence[Hashable]]) -> Tensor:
        """Reads a pack of prompts, each with its rows' keys. Returns each prompt's next logits, [prompts, V]."""

    def advance(self, feeds: Mapping[Hashable, Feed]) -> tuple[list[Hashable], Tensor]:
        """Reads each row's feed. Returns the keys in some order, and their next logits in that order."""

    def release(self, key: Hashable) -> None: ...


class FastSession:
    """A `Session` over a `PagedCache`. `prefill` and `extend` give hidden states, for models that are not sampled."""

    def __init__(self, network: Network, cache: PagedCache) -> None:
        self.network, self.cache = network, cache
        self.experts: Tensor | None = None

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
        self.cache.prepare()
        recurrence = PrefillRecurrence(self.cache.states, pack, [prompt.slot for prompt in prompts])
        return self._decode(embedded, Prefill(self.cache, pack, prompts), pack.edits, recurrence)

    def extend(self, feeds: Mapping[Hashable, Feed]) -> tuple[dict[Hashable, range], Tensor]:
        """The hidden states of every position fed, [T, width], and where each row's lie in them."""
        spans: dict[Hashable, range] = {}
        tokens: list[int] = []
        positions: list[int] = []
        edits: list[Edit] = []
        fed: list[Fed] = []
        for key in sorted(feeds, key=lambda key: self.cache[key].prompt.slot):
            feed, row = feeds[key], self.cache[key]
            if feed.restart:
                self.cache.forget(key)
            spans[key] = range(len(tokens), len(tokens) + len(feed.tokens))
            edits += [replace(edit, at=spans[key][edit.at]) for edit in feed.edits]
            tokens += feed.tokens
            first = row.prompt.next_position + row.length
            positions += range(first, first + len(feed.tokens))
            fed.append(self.cache.extend(row, len(feed.tokens)))

        device = self.network.device
        ids = torch.tensor(tokens, device=device)
        vectors = self.network.embed_tokens(ids)
        for key, span in spans.items():
            for at, spliced in feeds[key].vectors:
                vectors[span[at] : span[at] + len(spliced)] = spliced
        self.cache.prepare()
        prompts = {row.prompt_slot: row.prompt_length for row in fed}
        totals["eager"] += 1
        totals["keys read"] += sum(prompts.values()) + sum(row.length + row.positions for row in fed)
        embedded, step = Embedded(vectors, torch.tensor(positions, device=device), ids), Step.of(fed, device)
        return spans, self._decode(embedded, Extend(self.cache, step), edits, ExtendRecurrence(self.cache.states, step))

    def _decode(self, embedded: Embedded, attention: Attention, edits: Sequence[Edit], own: Recurrence) -> Tensor:
        hidden, self.experts = self.network.routers.record(lambda: self.network.decode(embedded, attention, edits, own))
        return hidden
