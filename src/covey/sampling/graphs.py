"""The commonest step, one token for each row, recorded whole: as a CUDA graph, or on CPU as a tape of kernel calls.

A recording fixes shapes and addresses. So rows are padded to a few counts, and a step's inputs go to one buffer.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from covey.kernels.cpu import tape
from covey.kernels.cuda import graph, trust
from covey.kernels.paging import PLACE_FIELDS, RUN_FIELDS, Step, Unrecordable, lay_out_singles
from covey.model.distribution import Distribution
from covey.model.network import Embedded, Network
from covey.sampling.attention import Extend
from covey.sampling.cache import PagedCache, staged
from covey.sampling.draw import Rule, draw_on_device
from covey.sampling.recurrent import ExtendRecurrence
from covey.sampling.session import totals

log = logging.getLogger(__name__)

Replay = Callable[[], Sequence[Tensor]]
Drawing = tuple[Distribution, Rule]

_FIELDS = (1, 1, 1, 1, 1, PLACE_FIELDS, 2 * RUN_FIELDS)
"""Numbers for each row: its token, where to find that, its position id, `unstoppable`, its uniform, place and runs."""


class Habits(NamedTuple):
    recorder: Callable[[], Callable[[Replay], Replay]]
    pad: Callable[[int], int]
    asynchronous: bool
    """Whether the device works while the host goes on. Then a launch is what costs, and recordings are kept."""
    rehearsals: int = 0
    """Eager steps of one shape before it is recorded: about as many as the recording costs."""
    most_recordings: int = 64


def _pad_for_gpu(rows: int) -> int:
    """8, 16, 24, 32, 48, 64, 96 … An idle row costs a GPU next to nothing, and a graph a tenth of a second."""
    unit = max(8, 1 << max(0, (rows - 1).bit_length() - 2))
    return -(-rows // unit) * unit


def _pad_for_cpu(rows: int) -> int:
    return rows if rows < 3 else rows + -rows % (2 if rows < 16 else 4)


HABITS = {
    "cpu": Habits(lambda: tape.record, _pad_for_cpu, asynchronous=False, rehearsals=10, most_recordings=4),
    "cuda": Habits(graph.Recorder, _pad_for_gpu, asynchronous=True),
}


class Inputs(NamedTuple):
    """What the rows bring to a step."""

    keys: Sequence[Hashable]
    tokens: Sequence[int]
    """Each row's token. If the host has not seen that yet, ~p, where p is the row's place in the previous step."""
    unstoppable: Sequence[bool]
    uniforms: Sequence[float]


@dataclass
class _Recordings:
    """They hold no reference to their network, and of the cache only its `addresses`."""

    fingerprint: Hashable
    cache: PagedCache
    board: Tensor
    """The last step's tokens, and then the next step's inputs."""
    record: Callable[[Replay], Replay]
    replays: dict[tuple[int, Drawing | None], Replay] = field(default_factory=dict)
    refusal: str | None = None


_kept: WeakKeyDictionary[Network, _Recordings] = WeakKeyDictionary()


@contextmanager
def open_graphs(network: Network, most_rows: int, merged: Sequence[int]) -> Iterator[Graphs]:
    """Takes up the network's recordings from its last call, if all that they read is where it was."""
    habits, device = HABITS[network.device.type], network.device
    most_rows = habits.pad(most_rows)
    fingerprint = most_rows, tuple(merged), _fingerprint(network) if habits.asynchronous else None
    recordings = _kept.pop(network, None)
    if recordings is None or recordings.fingerprint != fingerprint:
        board = torch.zeros(most_rows * (1 + sum(_FIELDS)), dtype=torch.int64, device=device)
        recordings = _Recordings(fingerprint, PagedCache(device), board, habits.recorder())
    try:
        yield Graphs(network, recordings, habits, most_rows)
    finally:
        recordings.cache.clear()
    if habits.asynchronous:
        _kept[network] = recordings


def _fingerprint(network: Network) -> Hashable:
    tensors = [(t.data_ptr(), t.dtype, t.shape) for t in (*network.parameters(), *network.buffers())]
    adapters = [module for module in network.modules() if hasattr(module, "lora_A")]
    switches = repr([(layer.disable_adapters, layer.active_adapters, layer.scaling) for layer in adapters])
    return tuple(tensors), switches, torch.is_inference_mode_enabled()


class Graphs:
    def __init__(self, network: Network, recordings: _Recordings, habits: Habits, most_rows: int) -> None:
        self.cache, self.asynchronous = recordings.cache, habits.asynchronous
        self._network, self._recordings, self._habits, self._most_rows = network, recordings, habits, most_rows
        self._rehearsed: Counter[Hashable] = Counter()
        self._hooks = [hooks for m in network.stock.modules() for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._refusals: set[str] = set()

    def find(self, rows: int, drawing: Drawing | None) -> Replay | None:
        """The recording for this many rows, if there is to be one. It ends with the draw, or else with the logits."""
        recordings, shape = self._recordings, (self._habits.pad(rows), drawing)
        if any(self._hooks) and any(_is_users(hook) for hooks in self._hooks for hook in hooks.values()):
            self._refuse("a module has a forward hook, which a replay would not call")
            return None
        if shape not in recordings.replays and not recordings.refusal:
            self._rehearsed[shape] += 1
            if self._rehearsed[shape] <= self._habits.rehearsals:
                return None
            del self._rehearsed[shape]
            self._record(*shape)
        if recordings.refusal:
            self._refuse(recordings.refusal)
        return recordings.replays.get(shape)

    def launch(self, replay: Replay, given: Inputs) -> Sequence[Tensor]:
        """Reads one position for each row. Those of one prompt should be neighbours. It waits for no result."""
        cache, count, size = self.cache, len(given.keys), self._habits.pad(len(given.keys))
        positions, *fed = cache.extend_each(given.keys)
        places, runs = lay_out_singles(*fed)
        tokens, bits = np.array(given.tokens), np.array(given.uniforms).view(np.int64)
        sources = np.where(tokens < 0, ~tokens, self._most_rows + np.arange(count))
        inputs, start = np.zeros(size * sum(_FIELDS), np.int64), 0
        columns: tuple[Any, ...] = tokens, sources, positions, given.unstoppable, bits, places.ravel(), runs.ravel()
        for column, fields in zip(columns, _FIELDS, strict=True):
            inputs[start : start + len(column)] = column
            start += size * fields
        cache.prepare()
        self._inputs(size).copy_(staged(torch.from_numpy(inputs), cache.device), non_blocking=True)
        totals.update({"replayed": 1, "keys read": int(runs[:, 4].sum())})
        return [result[:count] for result in replay()]

    def step(self, size: int, drawing: Drawing | None) -> Sequence[Tensor]:
        """What is recorded. With inputs of zero, every row is idle. A mixture's last result is its experts."""
        network, board = self._network, self._recordings.board
        _, sources, positions, unstoppable, uniforms, places, runs = self._inputs(size).split_with_sizes(
            [size * fields for fields in _FIELDS]
        )
        tokens = board.index_select(0, sources)
        embedded, step = Embedded(network.embed_tokens(tokens), positions, tokens), Step(places, runs)
        attention, recurrence = Extend(self.cache, step), ExtendRecurrence(self.cache.states, step)
        hidden, experts = network.routers.record(lambda: network.decode(embedded, attention, (), recurrence))
        logits, routed = network.logits(hidden), [] if experts is None else [experts]
        if drawing is None:
            return [logits, *routed]
        distribution, rule = drawing
        tokens, logprobs = draw_on_device(logits, distribution, unstoppable.bool(), uniforms.view(torch.float64), rule)
        board[:size] = tokens
        return [tokens, logprobs, *routed]

    def _inputs(self, size: int) -> Tensor:
        return self._recordings.board[self._most_rows : self._most_rows + size * sum(_FIELDS)]

    def _record(self, size: int, drawing: Drawing | None) -> None:
        recordings = self._recordings
        if len(recordings.replays) >= self._habits.most_recordings:
            del recordings.replays[next(iter(recordings.replays))]
        drawn = recordings.board.clone()
        recordings.board.zero_()
        try:
            recordings.replays[size, drawing] = recordings.record(lambda: self.step(size, drawing))
            totals["recorded"] += 1
        except Unrecordable as reason:
            recordings.refusal = str(reason)
        recordings.board.copy_(drawn)

    def _refuse(self, reason: str) -> None:
        if reason not in self._refusals and self.cache.device.type == "cuda":
            trust.fall_back("The CUDA graph for decoding", reason)
        elif reason not in self._refusals:
            log.debug("Decoding steps are not recorded, because %s.", reason)
        self._refusals.add(reason)


def _is_users(hook: Callable[..., Any]) -> bool:
    """Transformers leaves hooks behind once hidden states have been asked for. They do nothing in a decoding step."""
    return not getattr(hook, "__module__", "").startswith("transformers.")
