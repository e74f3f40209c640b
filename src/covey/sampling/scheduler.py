"""Decides which rows hold pages and which run. It counts, and knows no model or tensor."""

import math
import time
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from covey.sampling import cache
from covey.sampling.cache import count_pages

R = TypeVar("R", bound=Hashable)

_FULL = 0.97
"""Rows enter only up to this share of the pages, so that the next token does not put them back again."""


@dataclass(eq=False)
class _Group(Generic[R]):
    rows: Sequence[R]
    prompt_tokens: int
    least: int
    """The pages that each row claims from the start."""
    most: int
    """The pages that a row is expected to need at worst."""
    live: int = 0


class Scheduler(Generic[R]):
    """Groups enter in order while their prompts fit, with a start on each response.

    When rows outgrow the pages, the shortest are put back: they lose their pages, and read their tokens again when
    there is room. A prompt stays until its last row ends. One row always runs, even if it alone needs more than all.
    """

    def __init__(self, tokens: int, most_rows: int, patience: float = math.inf, slots: float = math.inf) -> None:
        self.tokens, self._most_rows = tokens, most_rows
        self._slots = slots
        """How many more rows and prompts may enter. Each has a recurrent state, even while it is put back."""
        self._patience = patience
        """Seconds after which a paused row no longer keeps other rows out."""
        self.used = 0
        """Pages claimed by prompts and rows."""
        self.put_back: list[R] = []
        """Rows that have lost their pages. The caller empties it."""
        self._queue: deque[_Group[R]] = deque()
        self._groups: dict[R, _Group[R]] = {}
        self._claims: dict[R, int] = {}
        self._outside: dict[R, None] = {}
        self._paused: dict[R, float] = {}
        self._prompt_pages = 0

    @property
    def pages(self) -> int:
        return count_pages(self.tokens)

    @property
    def busy(self) -> bool:
        return bool(self._groups or self._queue)

    def add(self, rows: Sequence[R], prompt_tokens: int, least: int, most: int) -> None:
        """Queues a group whose rows each take between `least` and `most` tokens."""
        self._queue.append(_Group(rows, prompt_tokens, count_pages(least), count_pages(most), len(rows)))

    def admit(self, prompt_tokens: int) -> list[Sequence[R]]:
        """The groups that enter now, until their prompts reach this many tokens. Rows that were put back go first."""
        entering: list[Sequence[R]] = []
        while self._queue and prompt_tokens > 0 and self._outside.keys() <= self._paused.keys():
            group, overdue = self._queue[0], self._overdue()
            prompt = count_pages(group.prompt_tokens)
            if self._groups and not (
                len(self._claims) - len(overdue) + len(group.rows) <= self._most_rows
                and len(group.rows) < self._slots
                # Prompts are never put back, so they must leave room for a row to finish.
                and self._prompt_pages + prompt + min(group.most, self.pages // 2) <= self.pages
                and self._make_room(prompt + len(group.rows) * group.least, overdue)
            ):
                break
            self._queue.popleft()
            self._slots -= 1 + len(group.rows)
            self._prompt_pages += prompt
            self.used += prompt
            for row in group.rows:
                self._groups[row] = group
                self._claim(row, 0)
            prompt_tokens -= group.prompt_tokens
            entering.append(group.rows)
        return entering

    def plan(self, lengths: Mapping[R, int]) -> list[R]:
        """Of the rows that want to reach these lengths, those that may."""
        claims = self._claims
        running = dict.fromkeys([row for row in lengths if row in claims][: self._most_rows])
        full = cache.PAGE
        for row in [row for row in running if not 0 <= claims[row] * full - lengths[row] < full]:
            self._claim(row, lengths[row])
        while self.used > self.pages and len(claims) > bool(running):
            overdue, longest = self._overdue(), max(running, key=lengths.__getitem__, default=None)
            row = min(overdue or (row for row in claims if row != longest), key=claims.__getitem__)
            self._evict(row)
            running.pop(row, None)
        # The last to leave were the longest, and are the least likely to be put back again.
        for row in [row for row in reversed(self._outside) if row in lengths]:
            # If nothing else can run, any paused row makes way.
            idle = self._overdue() if running else [row for row in self._paused if row in claims]
            fits = len(running) < self._most_rows and self._make_room(self._needs(row, lengths[row]), idle)
            if not fits and len(claims) > (0 if running else len(idle)):
                break
            for other in [] if fits else idle:
                self._evict(other)
            del self._outside[row]
            self._claim(row, lengths[row])
            running[row] = None
        return list(running)

    def pause(self, row: R) -> None:
        """The row waits for something outside the sampler, such as a tool."""
        self._paused[row] = time.monotonic()

    def resume(self, row: R) -> None:
        self._paused.pop(row, None)

    def release(self, row: R) -> None:
        group = self._groups.pop(row)
        self.used -= self._claims.pop(row, 0)
        self._outside.pop(row, None)
        self._paused.pop(row, None)
        group.live -= 1
        self._slots += 1 if group.live else 2
        if not group.live:
            self.used -= count_pages(group.prompt_tokens)
            self._prompt_pages -= count_pages(group.prompt_tokens)

    def _needs(self, row: R, length: int) -> int:
        return max(count_pages(length), self._groups[row].least)

    def _claim(self, row: R, length: int) -> None:
        pages = self._needs(row, length)
        self.used += pages - self._claims.get(row, 0)
        self._claims[row] = pages

    def _overdue(self) -> list[R]:
        began = time.monotonic() - self._patience
        return [row for row, since in self._paused.items() if since <= began and row in self._claims]

    def _make_room(self, pages: int, idle: list[R]) -> bool:
        """Whether this many more pages fit, if need be in place of `idle` rows."""
        room = int(_FULL * self.pages) - pages
        if self.used - sum(self._claims[row] for row in idle) > room:
            return False
        for row in sorted(idle, key=self._claims.__getitem__):
            if self.used > room:
                self._evict(row)
        return True

    def _evict(self, row: R) -> None:
        self.used -= self._claims.pop(row)
        self._outside[row] = None
        self.put_back.append(row)
