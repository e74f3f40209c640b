"""The loop that takes rollouts to their end under a policy's interventions, whichever engine draws the tokens."""

import math
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from covey.config.rollout import RolloutConfig
from covey.errors import RunError, UserError
from covey.model.distribution import Distribution
from covey.model.network import Embedded, Network
from covey.model.pack import Pack
from covey.rollouts import Group, Prompt, Rollout
from covey.sampling.interventions import Intervention
from covey.sampling.row import Row
from covey.seeds import derive_seed


class Sampler(Protocol):
    def sample(self, prompts: Sequence[Prompt], settings: RolloutConfig, seed: int = 0) -> list[Group]:
        """A group for each prompt, from the current weights. In a run, every rank must call it together."""


class Actor(Protocol):
    """What sampling needs of a policy."""

    network: Network
    stop_ids: tuple[int, ...]

    @property
    def interventions(self) -> list[Intervention]: ...

    def distribution(self, temperature: float) -> Distribution: ...

    def embed(self, pack: Pack) -> Embedded: ...

    def read(self, prompt: Prompt, rollout: Rollout) -> None: ...


class Draw(NamedTuple):
    row: Row
    token: int
    logprob: float
    candidates: list[int] | None = None


class Engine(Protocol):
    patience: float
    """Seconds for which it can be left alone while every row waits."""

    def admit(self) -> list[Row]:
        """The rows that start now."""

    def advance(self, rows: list[Row]) -> list[Draw] | None:
        """Takes back steered rows, which may be done or waiting, and draws a token for some. None when all is done."""


def make_rows(network: Network, prompt: Prompt, settings: RolloutConfig, seed: int) -> list[Row]:
    room = None if network.context_length is None else network.context_length - len(prompt.tokens)
    if room is not None and room < 1:
        raise UserError(
            f"Prompt {prompt.id} has {len(prompt.tokens):,} tokens, which leaves no room in the model's context of "
            f"{network.context_length:,}. Shorten or remove it."
        )
    seeds = (derive_seed(seed, prompt.id, prompt.seed, index) for index in range(settings.group_size))
    rows = [Row(prompt, row_seed, settings.limit(prompt), room) for row_seed in seeds]
    for row in rows:
        row.temperature = settings.temperature
    return rows


def steer_to_end(actor: Actor, engine: Engine, settings: RolloutConfig) -> None:
    interventions = actor.interventions
    with ExitStack() as stack:
        for intervention in interventions:
            stack.enter_context(intervention.sampling())
        waiting: list[Row] = []
        draws: list[Draw] | None = []
        live = 0
        while draws is not None:
            entered = engine.admit()
            live += len(entered)
            woken = _wake(waiting, engine.patience if len(waiting) == live else 0) if waiting else []
            due = [*_accept(draws, actor.stop_ids, settings.min_new_tokens), *woken, *entered]
            for intervention in interventions:
                intervention.steer([row for row in due if row.waiting is None])
            for row in due:
                row.enforce_limits()
            live -= len([row for row in due if row.rollout.stop is not None and row.done])
            waiting = list(dict.fromkeys([row for row in (*waiting, *due) if row.waiting is not None]))
            draws = engine.advance(due)


def as_groups(actor: Actor, groups: list[list[Row]]) -> list[Group]:
    for row in (row for rows in groups for row in rows):
        actor.read(row.prompt, row.rollout)
    return [Group(rows[0].prompt, [row.rollout for row in rows]) for rows in groups]


def _wake(rows: list[Row], patience: float) -> list[Row]:
    done = wait({row.waiting for row in rows if row.waiting}, patience, FIRST_COMPLETED).done
    woken = [row for row in rows if row.waiting in done]
    for row in woken:
        row.waiting = None
    return woken


def _accept(draws: list[Draw], stop_ids: tuple[int, ...], min_length: int) -> list[Row]:
    for row, token, logprob, candidates in draws:
        if not math.isfinite(logprob):
            raise RunError("The model's logits are not finite. If training made them so, lower train.lr.")
        if candidates:
            row.rollout.candidates[len(row.rollout.tokens)] = candidates
        if row.length < min_length:
            row.rollout.stoppable_from = len(row.rollout.tokens) + 1
        row.accept(token, logprob)
        if token in stop_ids:
            row.finish()
    return [draw.row for draw in draws]
