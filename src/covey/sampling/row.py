"""A response while it is being sampled. Interventions act on it, and it records what they did."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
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
        self.waiting: Future[Any] | None = None
        self._room = room
        self._feed = Feed()

    @property
    def done(self) -> bool:
        return self.rollout.stop is not None and self.waiting is None

    @property
    def pending(self) -> bool:
        """Whether it holds positions that the model has yet to read."""
        return bool(self._feed.tokens)

    def force(self, tokens: Sequence[int], kind: str = "forced", counted: bool = True) -> None:
        """Appends tokens that the model reads but did not choose, so they carry no loss."""
        self.rollout.forced.append(Insertion(len(self.rollout.tokens), len(tokens), kind))
        self._append(tokens)
        self.length += len(tokens) if counted else 0

    def splice(self, vectors: Tensor, kind: str = "latent") -> None:
        """Appends [K, width] embeddings. `Intervention.replay` must rebuild them for training."""
        self.rollout.splices.append(Insertion(len(self.rollout.tokens), len(vectors), kind))
        self._feed.vectors.append((len(self._feed.tokens), vectors))
        self._append([LATENT] * len(vectors))

    def edit(self, layer: int, apply: Callable[[Tensor], Tensor]) -> None:
        """Edits `layer`'s output at the newest position."""
        if not self.pending:
            raise ValueError("The model has already read this row's newest position. Put the edit in `Prompt.edits`.")
        self.rollout.edits.append(Edit(layer, len(self.rollout.tokens) - 1, apply))
        self._feed.edits.append(Edit(layer, len(self._feed.tokens) - 1, apply))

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
        self.rollout.restarts.append(len(self.rollout.tokens))
        self._feed = Feed(restart=True)
        self.force(history, kind, counted=False)

    def finish(self) -> None:
        """Ends the response here, as a stop token would."""
        self.rollout.stop = "stop"

    def resume(self) -> None:
        """Goes on although the response has just ended."""
        self.rollout.stop = None

    # The engine's side.

    def accept(self, token: int, logprob: float) -> None:
        self._append([token])
        self.rollout.sampled[-1], self.rollout.logprobs[-1] = True, logprob
        self.length += 1

    def enforce_limits(self) -> None:
        rollout = self.rollout
        excess = -1 if self._room is None else len(rollout.tokens) - (rollout.restarts or [0])[-1] - self._room
        if excess > 0:
            rollout.truncate(len(rollout.tokens) - excess)
        if rollout.stop is None and self.waiting is None and (self.length >= self.limit or excess >= 0):
            rollout.stop = "length"

    def take_feed(self) -> Feed:
        feed, self._feed = self._feed, Feed()
        return feed

    def _append(self, tokens: Sequence[int]) -> None:
        self._feed.tokens += tokens
        self.rollout.tokens += tokens
        self.rollout.sampled += [False] * len(tokens)
        self.rollout.logprobs += [0.0] * len(tokens)
