"""The training step."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from transformers import set_seed

from covey.data.order import Order
from covey.data.tasks import Progress, Task
from covey.errors import RunError
from covey.objective.advantages import estimate
from covey.rewards.base import apply_rewards
from covey.rollouts import Group, Prompt
from covey.seeds import derive_seed
from covey.training import agreement
from covey.training.balance import balance
from covey.training.gradients import Lesson, accumulate, as_families, teaches
from covey.training.optimizer import Optimizer, learning_rate
from covey.training.stage import Kept, Parts, Stage
from covey.training.summary import summarise
from covey.training.sums import Sums

log = logging.getLogger(__name__)


class Trainer:
    """Trains one stage. Every random draw follows from the seed and a count, so there is no random state to save."""

    def __init__(self, stage: Stage[Any], task: Task, parts: Parts) -> None:
        self.stage, self.task, self.parts = stage, task, parts
        self.config, self.world = stage.config, stage.world
        self.seed = derive_seed(self.config.train.seed, stage.name)
        self.order = Order(len(task), self.config.train.prompts_per_step, self.seed, self.config.data.shuffle)
        self.steps = stage.steps = self.order.steps(self.config.train)
        self.optimizer = Optimizer(stage.learner.weights, self.config.train)
        self.batches_drawn = 0
        self.skipped_updates = 0
        self._supervised = self.config.train.method == "sft"
        self._seconds = Sums()
        parts.supply_reference(stage)
        self._lagging = None
        if self.config.rollout.sync_every > 1 and not self._supervised:
            self._lagging = stage.learner.weights.snapshot()
            parts.hooks.append(Kept(self._lagging))

    def step(self) -> tuple[dict[str, Any], list[Group]]:
        """Returns the step's metrics, which cover all ranks, and this rank's groups."""
        self._seconds.clear()
        set_seed(derive_seed(self.seed, self.stage.step, self.world.rank) % 2**32)
        with self._timed("step"):
            groups = self.imitate() if self._supervised else self.explore()
            groups = balance(groups, self.world, self._supervised or self.parts.objective.needs_every_rollout)
            with self._timed("train"):
                lessons = self.weigh(self.choose(groups))
            metrics = self.update(lessons)
            self.stage.step += 1
            for hook in self.parts.hooks:
                metrics |= hook.after_step(self.stage, groups) or {}
        outcome = {"reward": None, "sampled_tokens": 0} if self._supervised else summarise(groups, self.world)
        return outcome | metrics | {f"{phase}_seconds": spent for phase, spent in self._seconds.items()}, groups

    def prompt(self, first_index: int = 0) -> dict[int, Prompt]:
        """This rank's prompts of the next batch, by their place in the step."""
        batch, self.batches_drawn = self.batches_drawn, self.batches_drawn + 1
        seed = derive_seed(self.seed, "batch", batch)
        progress = Progress(True, self.stage.step, self.steps, self.order.epoch(batch), seed)
        prompts = {}
        for place, row in self.world.share(list(enumerate(self.order.indices(batch)))):
            prompt = prompts[first_index + place] = self.task.prompt(row, progress)
            prompt.seed = derive_seed(seed, place // len(self.task))
        self.task.prefetch(self.world.share(self.order.indices(batch + 1)))
        return prompts

    def imitate(self) -> list[Group]:
        """SFT is the same step with given rollouts."""
        return [
            Group(prompt, [self.task.target(prompt)], index, totals=[1.0]) for index, prompt in self.prompt().items()
        ]

    def explore(self) -> list[Group]:
        """Samples and rewards a batch, and further ones while the objective wants flat groups replaced."""
        if self._lagging and not self._lag:
            self._lagging.follow()
        size, groups = self.order.batch_size, []
        for draw in range(1 + self.config.objective.settled().resample_rounds):
            groups += self.reward(self.sample(self.prompt(draw * size)))
            if self.world.sum(sum(group.has_signal for group in groups))[0] >= size:
                break
        return groups

    def sample(self, prompts: dict[int, Prompt]) -> list[Group]:
        with self._timed("sample"), self._sampler_weights():
            groups = self.stage.learner.sample(list(prompts.values()), self.config.rollout, self.seed)
        for group, index in zip(groups, prompts, strict=True):
            group.index = index
        return groups

    def reward(self, groups: list[Group]) -> list[Group]:
        with self._timed("reward"):
            apply_rewards(self.parts.rewards, groups)
        failures = self.world.gather([reason for group in groups for reason in group.failures.values()])
        if failures and len(failures) == self.world.sum(sum(len(group.rollouts) for group in groups))[0]:
            raise RunError(f"A reward failed on every rollout of the step. The first failure:\n{failures[0]}")
        if failures:
            log.warning("%d rollouts could not be scored and are left out. The first: %s", len(failures), failures[0])
        return groups

    def choose(self, groups: list[Group]) -> list[list[Group]]:
        """The groups of each minibatch: a batch's worth, with flat groups only where others are lacking."""
        size, count = self.order.batch_size, self.config.train.minibatches
        ranked = sorted(self.world.gather([(not group.has_signal, group.index) for group in groups]))
        places = {index: place for place, index in enumerate(sorted(index for _, index in ranked[:size]))}
        return [[g for g in groups if places.get(g.index, size) * count // size == part] for part in range(count)]

    def weigh(self, minibatches: list[list[Group]]) -> list[list[Lesson]]:
        """Gives each scored rollout its advantage, and the log-probabilities that must be taken before any update."""
        objective, groups = self.parts.objective, [group for part in minibatches for group in part]
        lessons = {lesson.rollout: lesson for group in groups for lesson in self._lessons(group)}
        everything = list(lessons.values())
        if objective.needs_reference and self.parts.reference:
            with self.parts.reference():
                for lesson, logprobs in zip(everything, self.stage.logprobs(as_families(everything)), strict=True):
                    lesson.reference = logprobs
        if objective.kl_in_reward:
            self._record_old(everything)
        for group in groups:
            rewards = [self._penalised(t, lessons.get(r)) for t, r in zip(group.totals, group.rollouts, strict=True)]
            group.advantages = [1.0] if self._supervised else estimate(rewards, objective.advantage)
            for rollout, advantage in zip(group.rollouts, group.advantages, strict=True):
                if rollout in lessons:
                    lessons[rollout].advantage = advantage
        parts = [[lessons[r] for g in part for r in g.rollouts if r in lessons] for part in minibatches]
        if len(parts) > 1 and not self._supervised:
            self._record_old([item for part in parts[1:] for item in part if teaches(item, objective)])
        return parts

    def update(self, minibatches: list[list[Lesson]]) -> dict[str, Any]:
        lr = learning_rate(self.config.train, self.stage.step, self.steps)
        sums = Sums()
        metrics: dict[str, Any] = {"logprob_gap": None}
        norms: list[float] = []
        for lessons in minibatches * self.config.train.passes:
            with self._timed("train"):
                sums.add(accumulate(self.stage, self.parts.objective, lessons))
                if not norms and not self._supervised:
                    metrics |= self.verify([lesson for part in minibatches for lesson in part])
            with self._timed("optimizer"):
                norms.append(self.optimizer.step(lr))
            if not math.isfinite(norms[-1]):
                self.skipped_updates += 1
                log.warning("The gradient is not finite, so this update is skipped (%d so far).", self.skipped_updates)
        loss, entropy, kl, tokens = self.world.sum(*(sums[key] for key in ("loss", "entropy", "kl", "tokens")))
        metrics |= {"loss": loss / len(norms), "entropy": entropy / tokens if tokens else None}
        if self.parts.objective.needs_reference:
            metrics["kl"] = kl / tokens if tokens else None
        return metrics | {"grad_norm": sum(norms) / len(norms), "lr": lr, "skipped_updates": self.skipped_updates}

    def verify(self, lessons: Sequence[Lesson]) -> dict[str, float | None]:
        """Stops before the update if the sampler disagrees. A sampler's lag is measured apart, and is no fault."""
        recorded = agreement.recorded_gap(self.stage, lessons)
        gap = recorded
        if recorded is None or self._lag:
            with self._sampler_weights():
                gap = agreement.probed_gap(self.stage, lessons)
        agreement.require_agreement(self.stage, gap)
        return {"logprob_gap": gap} | ({"staleness": recorded if self._lag else 0.0} if self._lagging else {})

    @property
    def _lag(self) -> int:
        return int(self.stage.step % self.config.rollout.sync_every) if self._lagging else 0

    def _sampler_weights(self) -> AbstractContextManager[None]:
        return self._lagging.applied() if self._lagging and self._lag else nullcontext()

    def _lessons(self, group: Group) -> Iterator[Lesson]:
        dtype = torch.promote_types(self.stage.learner.weights.dtype, torch.float32)
        for rollout, total in zip(group.rollouts, group.totals, strict=True):
            if total is not None and (choices := self.stage.policy.choices(rollout)):
                yield Lesson(group.prompt, rollout, torch.tensor(choices, dtype=dtype, device=self.world.device))

    def _record_old(self, lessons: Sequence[Lesson]) -> None:
        unseen = [lesson for lesson in lessons if lesson.old is None]
        for lesson, logprobs in zip(unseen, self.stage.logprobs(as_families(unseen)), strict=True):
            lesson.old = logprobs

    def _penalised(self, total: float | None, lesson: Lesson | None) -> float | None:
        objective = self.parts.objective
        if total is None or lesson is None or lesson.reference is None or lesson.old is None:
            return total
        return total - objective.kl_in_reward * float(objective.kl(lesson.reference - lesson.old).sum())

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.world.synchronise()
        self._seconds[phase] += time.perf_counter() - began
