"""Takes steered rows to their next token: through a graph where one serves, and otherwise by an eager pass.

On a GPU each step is launched before the last one's tokens are read, on the guess that steering will leave each row
alone. Where it does not, that row's position is forgotten and its draw dropped, and the other rows lose nothing.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import cast

import torch
from torch import Tensor

from covey.config.rollout import RolloutConfig
from covey.sampling.draw import Rule, draw_from_logits
from covey.sampling.graphs import Drawing, Graphs, Inputs
from covey.sampling.routing import Read, RoutingLog
from covey.sampling.row import Feed, Row
from covey.sampling.session import Session
from covey.sampling.sizing import PASS_TOKENS
from covey.sampling.steering import Actor, Draw

_MOST_FORCED = 8
"""On a GPU, up to this many unread tokens go through the graph, one a step. That costs less than an eager pass."""
_new = tuple.__new__
"""Makes a named tuple in half the time that its constructor takes."""


@dataclass(eq=False, slots=True)
class _Ticket:
    rule: Rule
    min_length: int
    uniform: float
    """For the row's next draw. It is taken before the last draw is steered, so drawing ahead changes no rollout."""
    first_logits: Tensor | None = None


class _Flight:
    """Draws on their way from the device, and each row's place among them."""

    def __init__(self, places: dict[Row, int], results: Sequence[Tensor] = ()) -> None:
        self.places = places
        self._results = [result.to("cpu", non_blocking=True, copy=True) for result in results]
        self._copied = torch.cuda.current_stream().record_event() if results and results[0].is_cuda else None

    def land(self) -> list[Draw]:
        if not self.places:
            return []
        if self._copied is not None:
            self._copied.synchronize()
        tokens, logprobs = (result.tolist() for result in self._results)
        return [_new(Draw, (row, tokens[at], logprobs[at], None)) for row, at in self.places.items()]


class Steps:
    def __init__(self, actor: Actor, usual: RolloutConfig, session: Session, graphs: Graphs | None) -> None:
        """A graph ends with the draw if all its rows draw as `usual` says."""
        self._actor, self._session, self._graphs = actor, session, graphs
        self._device, self._rule = actor.network.device, Rule.of(usual)
        # A CPU finds a nucleus faster by looking at it than by sorting the vocabulary.
        searches = self._device.type == "cpu" and usual.temperature and usual.top_p < 1 and not usual.top_k
        self._drawing: Drawing | None = None
        if not (self._rule.replay_truncation or searches):
            self._drawing = actor.distribution(usual.temperature), self._rule
        self._tickets: dict[Row, _Ticket] = {}
        self._fresh: dict[Row, Tensor] = {}
        """Rows whose next token follows their prompt directly, with its logits."""
        self._ready: dict[Row, None] = {}
        """Rows that have positions to read, and no draw under way."""
        self._flight = _Flight({})
        self.routing = RoutingLog(actor.network.routers.name)

    def add(self, row: Row, settings: RolloutConfig) -> None:
        self._tickets[row] = _Ticket(Rule.of(settings), settings.min_new_tokens, row.rng.random())

    def begin(self, rows: Sequence[Row], logits: Tensor) -> None:
        for row in rows:
            self._tickets[row].first_logits = logits

    def take_back(self, rows: list[Row]) -> list[Row]:
        """After steering, which may end a row, set it aside or add to it. Returns those with no draw under way."""
        flying = self._flight.places
        grounded = [row for row in rows if not (row in flying and row.go_straight_on())]
        for row in grounded:
            if self._graphs and row in flying:
                del flying[row]
                self._graphs.cache.forget(row, 1)
            if row.done:
                del self._tickets[row]
            elif row.waiting is None:
                ticket = self._tickets[row]
                logits, ticket.first_logits = ticket.first_logits, None
                if logits is None or row.pending:
                    self._ready[row] = None
                else:
                    self._fresh[row] = logits
        return grounded

    def lengths(self) -> dict[Row, int]:
        """The rows that could run now, each with the positions that it would then hold after its prompt."""
        ahead = {row: row.context + 1 for row in self._flight.places if row.length + 1 < row.limit}
        return ahead | {row: row.context for row in self._ready}

    def run(self, running: list[Row]) -> list[Draw]:
        """Runs some of the rows in `lengths`, and returns whatever draws are complete."""
        fresh, self._fresh = self._fresh, {}
        draws = self._draw(list(fresh), torch.stack(list(fresh.values()))) if fresh else []
        landing = self._take_flight()
        ready = [row for row in running if row in self._ready]
        if self._graphs:
            # A row that was put back has its whole context to read again.
            ahead = {row: landing.places[row] for row in running if row in landing.places and not row.pending}
            most = _MOST_FORCED if self._graphs.asynchronous else 1
            simple = dict.fromkeys(row for row in ready if 0 < row.unread_tokens <= most)
            # In two passes, a CPU would read the weights twice.
            whole = self._graphs.asynchronous or len(simple) == len(ready)
            if whole and (drawn := self._run_graph(self._graphs, list(simple), ahead)) is not None:
                draws += drawn
                ready = [row for row in ready if row not in simple]
        return draws + self._run_eagerly(ready) + landing.land()

    def _take_flight(self) -> _Flight:
        flight, self._flight = self._flight, _Flight({})
        for row in flight.places:
            self._tickets[row].uniform = row.rng.random()
        return flight

    def _run_graph(self, graphs: Graphs, joining: list[Row], ahead: dict[Row, int]) -> list[Draw] | None:
        """Each row reads one token: for a row in `ahead`, the one that is now being drawn. None if no graph serves."""
        usual = all(self._tickets[row].rule == self._rule and not row.alternatives for row in joining)
        drawing = self._drawing if usual else None
        # A draw outside the graph ends at once, and must not overtake the row's last.
        rows = [*ahead, *joining] if drawing else [*joining]
        if not rows or (replay := graphs.find(len(rows), drawing)) is None:
            return None
        if joining:
            rows.sort(key=lambda row: graphs.cache[row].prompt.slot)
        tickets = [self._tickets[row] for row in rows]
        tokens = [~ahead[row] if row in ahead else row.take_feed(1).tokens[0] for row in rows]
        short = [row.length + (row in ahead) < ticket.min_length for row, ticket in zip(rows, tickets, strict=True)]
        results = graphs.launch(replay, Inputs(rows, tokens, short, [ticket.uniform for ticket in tickets]))
        places = self._caught_up(rows) if joining else dict(zip(rows, count()))
        if self._actor.network.routers:
            *results, experts = results
            self.routing.add((Read(row.rollout, row.read - (row not in ahead), 1) for row in rows), experts)
        if drawing is None:
            return self._draw(list(places), results[0][list(places.values())])
        self._flight = _Flight(places, results)
        return [] if graphs.asynchronous else self._take_flight().land()

    def _run_eagerly(self, rows: list[Row]) -> list[Draw]:
        """A long feed is read over several passes. Only the paged cache can take one in pieces."""
        feeds: dict[Hashable, Feed] = {}
        room = PASS_TOKENS[self._device.type]
        for row in rows:
            feeds[row] = row.take_feed(max(1, room) if self._graphs else None)
            room -= len(feeds[row].tokens)
        if not feeds:
            return []
        keys, logits = self._session.advance(feeds)
        counts = {row: len(feeds[row].tokens) for row in cast(list[Row], keys)}
        self.routing.add((Read(row.rollout, row.read - n, n) for row, n in counts.items()), self._session.experts)
        places = self._caught_up(list(counts))
        return self._draw(list(places), logits if len(places) == len(keys) else logits[list(places.values())])

    def _caught_up(self, rows: list[Row]) -> dict[Row, int]:
        """The rows that have now read all their positions and so draw, with their places among `rows`."""
        places = {row: at for at, row in enumerate(rows) if not row.pending}
        for row in places:
            self._ready.pop(row, None)
        return places

    def _draw(self, rows: list[Row], logits: Tensor) -> list[Draw]:
        draws: list[Draw] = []
        for rule in dict.fromkeys(self._tickets[row].rule for row in rows):
            own = {at: row for at, row in enumerate(rows) if self._tickets[row].rule == rule}
            tickets = [(row, self._tickets[row]) for row in own.values()]
            unstoppable = torch.tensor([row.length < ticket.min_length for row, ticket in tickets], device=self._device)
            uniforms = torch.tensor([t.uniform for _, t in tickets], dtype=torch.float64, device=self._device)
            chosen, distribution = logits if len(own) == len(rows) else logits[list(own)], self._actor.distribution
            if asking := {at: row for at, row in enumerate(own.values()) if row.alternatives}:
                logprobs = distribution(rule.temperature).log_softmax(chosen[[*asking]], unstoppable[[*asking]])
                _note_likeliest([*asking.values()], logprobs)
            drawn = draw_from_logits(chosen, distribution(rule.temperature), unstoppable, uniforms, rule)
            draws += map(Draw, own.values(), drawn.tokens, drawn.logprobs, drawn.candidates or repeat(None))
            for row, ticket in tickets:
                ticket.uniform = row.rng.random()
        return draws


def _note_likeliest(rows: list[Row], logprobs: Tensor) -> None:
    best, ids = logprobs.topk(max(row.alternatives for row in rows))
    for row, tokens, values in zip(rows, ids.tolist(), best.tolist(), strict=True):
        row.likeliest[len(row.rollout.tokens)] = [*zip(tokens, values, strict=True)][: row.alternatives]
