"""Incremental decoding on the plain path, with the model's own attention and cache."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from covey.model.edits import editing
from covey.model.network import Embedded, Network
from covey.model.pack import Pack
from covey.rollouts import LATENT, Edit, Prompt
from covey.sampling.row import Feed

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(eq=False)
class _Cohort:
    """Rows of equal length. They need no padding and no mask, which every architecture can do without."""

    keys: list[Hashable]
    cache: dict[str, Any]
    """The model's cache under its argument's name; empty if the model returns none."""
    tokens: Tensor
    vectors: Tensor | None
    """All that the rows have read, [B, L] and [B, L, width], for a model without a cache to read again."""
    edits: list[list[Edit]]
    prompt: Prompt
    position: int = 0
    """The next position of an image-text model, which may count media otherwise than by tokens."""

    def select(self, members: list[int], keys: list[Hashable], keep: bool) -> "_Cohort":
        """A cohort of the given members. With `keep`, this one stays usable."""
        index = torch.tensor(members, device=self.tokens.device)
        cache = copy.deepcopy(self.cache) if keep else self.cache
        for state in cache.values():
            state.reorder_cache(index)
        vectors = None if self.vectors is None else self.vectors[index]
        edits = [list(self.edits[member]) for member in members]
        return replace(self, keys=keys, cache=cache, tokens=self.tokens[index], vectors=vectors, edits=edits)


class PlainSession:
    """A `Session` that batches the rows of one prompt for as long as they keep in step."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cohorts: dict[Hashable, _Cohort] = {}
        self._prompts: dict[Hashable, _Cohort] = {}
        accepted = inspect.signature(network.stock.forward).parameters
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in accepted else {})

    def admit(self, pack: Pack, embedded: Embedded, keys: Sequence[Sequence[Hashable]]) -> Tensor:
        logits = []
        for tree, rows in zip(pack.trees, keys, strict=True):
            tokens, vectors = pack.tokens[None, tree.index], embedded.vectors[None, tree.index]
            prompt = _Cohort([], {}, tokens[:, :0], vectors[:, :0], [[]], tree.prompt)
            logits.append(self._read(prompt, tokens, vectors, [tree.prompt.edits]))
            self._prompts |= dict.fromkeys(rows, prompt)
            self._cohorts |= dict.fromkeys(rows, prompt.select([0] * len(rows), list(rows), keep=True))
        return torch.cat(logits)

    def advance(self, feeds: Mapping[Hashable, Feed]) -> tuple[list[Hashable], Tensor]:
        for key, feed in feeds.items():
            if feed.restart:
                self._cohorts[key] = self._prompts[key].select([0], [key], keep=True)
        keys, logits = [], []
        for whole in dict.fromkeys(self._cohorts[key] for key in feeds):
            for cohort in self._divide(whole, feeds):
                keys += cohort.keys
                logits.append(self._feed(cohort, [feeds[key] for key in cohort.keys]))
        return keys, torch.cat(logits)

    def release(self, key: Hashable) -> None:
        del self._cohorts[key], self._prompts[key]

    def _divide(self, cohort: _Cohort, feeds: Mapping[Hashable, Feed]) -> list[_Cohort]:
        """Splits a cohort by the length of its rows' feeds, and returns the parts that have one."""
        by_length = defaultdict(list)
        for member, key in enumerate(cohort.keys):
            if self._cohorts.get(key) is cohort:
                by_length[len(feeds[key].tokens) if key in feeds else 0].append(member)
        parts = []
        for length, members in by_length.items():
            part = cohort
            if len(members) < len(cohort.keys):
                part = cohort.select(members, [cohort.keys[member] for member in members], keep=len(by_length) > 1)
                self._cohorts |= dict.fromkeys(part.keys, part)
            parts += [part] if length else []
        return parts

    def _feed(self, cohort: _Cohort, feeds: list[Feed]) -> Tensor:
        tokens = torch.tensor([feed.tokens for feed in feeds], device=self._network.device)
        vectors = self._network.embed_tokens(tokens)
        for member, feed in enumerate(feeds):
            for at, spliced in feed.vectors:
                vectors[member, at : at + len(spliced)] = spliced
        # Recurrent caches take one position at a time.
        for at in range(tokens.shape[1]):
            edits = [[replace(edit, at=0) for edit in feed.edits if edit.at == at] for feed in feeds]
            logits = self._read(cohort, tokens[:, at : at + 1], vectors[:, at : at + 1], edits)
        return logits

    def _read(self, cohort: _Cohort, tokens: Tensor, vectors: Tensor, edits: list[list[Edit]]) -> Tensor:
        if cohort.vectors is not None:
            read = cohort.tokens.shape[1]
            tokens, vectors = torch.cat([cohort.tokens, tokens], 1), torch.cat([cohort.vectors, vectors], 1)
            edits = [
                old + [replace(edit, at=edit.at + read) for edit in new]
                for old, new in zip(cohort.edits, edits, strict=True)
            ]
        flat = [replace(edit, at=row * tokens.shape[1] + edit.at) for row, own in enumerate(edits) for edit in own]
        with editing(self._network.layers if flat else [], flat):
            output = self._forward(cohort, tokens, vectors)
        cohort.cache = {name: state for name, state in output.items() if name in _CACHE_NAMES}
        cohort.tokens, cohort.vectors, cohort.edits = tokens, None if cohort.cache else vectors, edits
        logits: Tensor = output.logits[:, -1]
        return logits

    def _forward(self, cohort: _Cohort, tokens: Tensor, vectors: Tensor) -> Any:
        stock, tower, options = self._network.stock, self._network.tower, cohort.cache | self._options
        if tower is None:
            inputs = {"inputs_embeds": vectors} if bool((tokens == LATENT).any()) else {"input_ids": tokens}
            return stock(**inputs, **options)
        prompts = [] if cohort.cache else [cohort.prompt] * len(tokens)
        if cohort.cache:
            # Left to itself, an M-RoPE model would go on from whichever prompt it read last.
            options["position_ids"] = torch.full_like(tokens, cohort.position)
        output, cohort.position = tower.run_plainly(stock, prompts, tokens, vectors, math.inf, **options)
        return output
