"""A response while it is being sampled. Interventions act on it, and it records what they did."""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from covey.rollouts import LATENT, Action, Edit, Insertion, Prompt, Rollout


@dataclass
class Feed:
    """Positions that the model has yet to read. `at` counts from the first of them."""

    tokens: list[int] = field(default_factory=list)
    vectors: list[tuple[int, Tensor]] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    restart: bool = False
    """Forget all but the prompt first."""


class Row:
    def __init__(self, prompt: Prompt, seed: int, limit: int, room: int | None = None) -> None:
        self.prompt = prompt
        self.rollout = Rollout()
        self.rng = random.Random(seed)
        """This row's own randomness, which no other row can disturb."""
        self.limit = limit
        """The row is cut off when `length` reaches this. An intervention may move it."""
        self.length = 0
        """Tokens so far, without spliced positions and uncounted forced ones."""
        self.state: dict[str, Any] = {}
        """Scratch space for interventions. It ends with the row; what should last goes in `rollout.notes`."""
        self.temperature = 1.0
        """That of its tokens, for an intervention that draws choices of its own. A server's rows differ in it."""
        self.alternatives = 0
        self.likeliest: dict[int, list[tuple[int, float]]] = {}
        """By position, that many of the likeliest tokens, with their log-probabilities."""
        self.waiting: Future[Any] | None = None
        self._room = room
        self._read = 0
        """The first position of the rollout that the model has yet to read."""
        self._start = 0
        """Where the last segment begins."""
        self._restarted = False
        self._vectors: list[tuple[int, Tensor]] = []
        """The last segment's splices, by position. A row that is put back reads them again."""

    @property
    def done(self) -> bool:
        return self.rollout.stop is not None and self.waiting is None

    @property
    def pending(self) -> bool:
        """Whether it holds positions that the model has yet to read."""
        return self._read < len(self.rollout.tokens)

    def force(self, tokens: Sequence[int], kind: str = "forced", counted: bool = True) -> None:
        """Appends tokens that the model reads but did not choose, so they carry no loss."""
        self.rollout.forced.append(Insertion(len(self.rollout.tokens), len(tokens), kind))
        self._append(tokens)
        self.length += len(tokens) if counted else 0

    def splice(self, vectors: Tensor, kind: str = "latent") -> None:
        """Appends [K, width] embeddings. `Intervention.replay` must rebuild them for training."""
        self.rollout.splices.append(Insertion(len(self.rollout.tokens), len(vectors), kind))
        self._vectors.append((len(self.rollout.tokens), vectors.detach().clone()))
        self._append([LATENT] * len(vectors))

    def edit(self, layer: int, apply: Callable[[Tensor], Tensor]) -> None:
        """Edits `layer`'s output at the newest position."""
        if not self.pending:
            raise ValueError("The model has already read this row's newest position. Put the edit in `Prompt.edits`.")
        self.rollout.edits.append(Edit(layer, len(self.rollout.tokens) - 1, apply))

    def act(self, choice: int, logprob: float) -> None:
        """Records a choice that is not a token."""
        self.rollout.actions.append(Action(len(self.rollout.tokens), choice, logprob))

    def wait(self, future: Future[Any]) -> None:
        """Sets the row aside while the others go on. It is steered again once `future` is done."""
        self.waiting = future

    def restart(self, history: Sequence[int], kind: str = "history") -> None:
        """Begins a new segment, whose context is the prompt and then `history`."""
        if not history:
            raise ValueError("A new segment needs at least one token of history.")
        self._start = len(self.rollout.tokens)
        self.rollout.restarts.append(self._start)
        self._vectors = []
        self.rewind()
        self.force(history, kind, counted=False)

    def finish(self) -> None:
        """Ends the response here, as a stop token would."""
        self.rollout.stop = "stop"

    def resume(self) -> None:
        """Goes on although the response has just ended."""
        self.rollout.stop = None

    # The engine's side. Most of it runs for every token of every row, while a GPU waits for its next step.

    @property
    def context(self) -> int:
        """The positions that follow the prompt, in the last segment."""
        return len(self.rollout.tokens) - self._start

    @property
    def read(self) -> int:
        """How many of the rollout's positions precede the first that the model has yet to read."""
        return self._read

    @property
    def unread_tokens(self) -> int:
        """How many positions the model has yet to read. Zero unless they are mere tokens that follow what it has."""
        edits, vectors, read = self.rollout.edits, self._vectors, self._read
        spliced = vectors and vectors[-1][0] + len(vectors[-1][1]) > read
        return 0 if self._restarted or spliced or (edits and edits[-1].at >= read) else len(self.rollout.tokens) - read

    def rewind(self) -> None:
        """The model has forgotten all but the prompt."""
        self._read, self._restarted = self._start, True

    def accept(self, token: int, logprob: float) -> None:
        rollout = self.rollout
        rollout.tokens.append(token)
        rollout.sampled.append(True)
        rollout.logprobs.append(logprob)
        self.length += 1

    def go_straight_on(self) -> bool:
        """Whether the row goes on with just one token to read, which then counts as read."""
        if straight := self.waiting is None and self.rollout.stop is None and self.unread_tokens == 1:
            self._read += 1
        return straight

    def enforce_limits(self) -> None:
        rollout = self.rollout
        excess = -1 if self._room is None else len(rollout.tokens) - self._start - self._room
        if excess > 0:
            rollout.truncate(len(rollout.tokens) - excess)
        if rollout.stop is None and self.waiting is None and (self.length >= self.limit or excess >= 0):
            rollout.stop = "length"

    def take_feed(self, most: int | None = None) -> Feed:
        """What the model has yet to read, or the first `most` positions of that. They then count as read."""
        start, edits = self._read, self.rollout.edits
        feed = Feed(self.rollout.tokens[start : most and start + most], restart=self._restarted)
        self._read, self._restarted = start + len(feed.tokens), False
        for at, vectors in self._vectors[max(0, bisect_left(self._vectors, start, key=itemgetter(0)) - 1) :]:
            if start < at + len(vectors) and at < self._read:
                feed.vectors.append((max(0, at - start), vectors[max(0, start - at) : self._read - at]))
        for edit in edits[bisect_left(edits, start, key=attrgetter("at")) :]:
            if edit.at < self._read:
                feed.edits.append(replace(edit, at=edit.at - start))
        return feed

    def _append(self, tokens: Sequence[int]) -> None:
        self.rollout.tokens += tokens
        self.rollout.sampled += [False] * len(tokens)
        self.rollout.logprobs += [0.0] * len(tokens)
