"""The native sampler: finished rows leave the batch, and waiting groups enter it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from covey import stopping
from covey.config.rollout import RolloutConfig
from covey.model.network import Network
from covey.model.pack import Pack
from covey.rollouts import Group, Prompt
from covey.sampling import sizing
from covey.sampling.cache import GROWTH
from covey.sampling.graphs import Graphs, open_graphs
from covey.sampling.plain import PlainSession
from covey.sampling.prepack import prepacked
from covey.sampling.row import Row
from covey.sampling.scheduler import Scheduler
from covey.sampling.session import FastSession, Session, totals as totals
from covey.sampling.steering import Actor, Draw, as_groups, make_rows, steer_to_end
from covey.sampling.steps import Steps

_FIRST_CLAIM = 256
"""Tokens of each response that must fit before its group enters."""
_PAUSE_SECONDS = 1.0


def sample(policy: Actor, prompts: Sequence[Prompt], settings: RolloutConfig, seed: int = 0) -> list[Group]:
    """A group for each prompt. A rollout depends on the seed, its prompt and its index, and not on its batch."""
    groups = [make_rows(policy.network, prompt, settings, seed) for prompt in prompts]
    if groups:
        with open_engine(policy, settings) as engine:
            for rows in groups:
                engine.add(rows, settings)
            steer_to_end(policy, engine, settings)
    return as_groups(policy, groups)


@contextmanager
def open_engine(policy: Actor, settings: RolloutConfig) -> Iterator[NativeEngine]:
    """Inside, the policy's weights must not change. `settings` size the engine, and name its usual way to draw."""
    network = policy.network
    most_rows = settings.max_rows or sizing.MOST_ROWS[network.device.type]
    with torch.no_grad(), prepacked(network) as merged, ExitStack() as stack:
        graphs = stack.enter_context(open_graphs(network, most_rows, merged)) if network.fast else None
        yield NativeEngine(policy, settings, most_rows, graphs)


class NativeEngine:
    """An `Engine` for `steer_to_end`. The scheduler says which rows run, and `Steps` runs them."""

    patience = stopping.POLL_SECONDS

    def __init__(self, policy: Actor, settings: RolloutConfig, most_rows: int, graphs: Graphs | None) -> None:
        self._policy, self._settings, self._most_rows = policy, settings, most_rows
        network, self._device = policy.network, policy.network.device
        self._cache = graphs.cache if graphs else None
        self._session: Session = FastSession(network, graphs.cache) if graphs else PlainSession(network)
        self._steps = Steps(policy, settings, self._session, graphs)
        self._allowance = sizing.allowance(sizing.free_bytes(self._device), self._device.type)
        # A model that an intervention runs, such as MemGen's weaver, follows the rows with a cache of its own.
        followers = {part for own in policy.interventions for part in own.modules() if isinstance(part, Network)}
        self._followers_bytes = GROWTH * sum(map(sizing.estimate_token_bytes, followers - {network}))
        self._state_bytes = 4 * network.mixers.state_values
        self._slots = sizing.count_slots(self._state_bytes, self._allowance, most_rows)
        self._states = 0 if graphs else self._slots
        """The rows and prompts for whose recurrent states memory is set aside."""
        tokens = self._tokens_that_fit(sizing.estimate_token_bytes(network) * (1 if graphs else sizing.PLAIN_COPIES))
        self._scheduler = Scheduler[Row](tokens, most_rows, _PAUSE_SECONDS if graphs else math.inf, self._slots)

    def add(self, rows: Sequence[Row], settings: RolloutConfig) -> None:
        """Queues the rows of one prompt, at any time. Of `settings`, they take how to draw and the minimum length."""
        for row in rows:
            self._steps.add(row, settings)
        prompt, limit, size = len(rows[0].prompt.tokens), rows[0].limit, min(self._most_rows, self._slots - 1)
        self._states = min(self._slots, self._states + len(rows) + math.ceil(len(rows) / size))
        if self._cache:
            self._cache.states.expected_slots = self._states
            least = min(limit, _FIRST_CLAIM)
        else:  # Each row copies its prompt, and none can be put back.
            least = limit = prompt + limit
            size = max(1, min(size, self._scheduler.tokens // least))
        for start in range(0, len(rows), size):
            self._scheduler.add(rows[start : start + size], prompt, least, limit)

    def admit(self) -> list[Row]:
        groups = self._scheduler.admit(sizing.PASS_TOKENS[self._device.type])
        self._put_back()
        if not groups:
            return []
        pack = Pack([(rows[0].prompt, []) for rows in groups], self._device)
        for rows, logits in zip(groups, self._session.admit(pack, self._policy.embed(pack), groups), strict=True):
            self._steps.begin(rows, logits)
        self._steps.routing.begin(pack, groups, self._session.experts)
        if self._cache:
            self._cache.most_tokens = self._scheduler.tokens = self._tokens_that_fit(self._cache.token_bytes)
        return [row for rows in groups for row in rows]

    def advance(self, rows: list[Row]) -> list[Draw] | None:
        for row in self._steps.take_back(rows):
            if row.done:
                self._session.release(row)
                self._scheduler.release(row)
            elif row.waiting is None:
                self._scheduler.resume(row)
            else:
                self._scheduler.pause(row)
        if not self._scheduler.busy:
            self._steps.routing.flush()
            return None
        stopping.poll()
        lengths = self._steps.lengths()
        running = self._scheduler.plan(lengths) if self._cache else list(lengths)
        self._put_back()
        return self._steps.run(running)

    def _put_back(self) -> None:
        while self._cache and self._scheduler.put_back:
            row = self._scheduler.put_back.pop()
            self._cache.forget(row)
            row.rewind()
            totals["put back"] += 1

    def _tokens_that_fit(self, token_bytes: int) -> int:
        room = self._allowance - self._state_bytes * self._states
        return self._settings.cache_tokens or max(1, int(room / (token_bytes + self._followers_bytes)))
