"""One update's gradient: rollouts with their advantages go through the policy in micro-batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from covey.model.pack import Family
from covey.model.recompute import recomputing_cheap_activations
from covey.objective.losses import Tokens
from covey.objective.normalisers import Totals
from covey.objective.objective import Objective
from covey.rollouts import Prompt, Rollout
from covey.training.stage import Stage
from covey.training.sums import Sums


@dataclass(eq=False)
class Lesson:
    """A rollout with what its loss needs. Each tensor has a log-probability for every choice."""

    prompt: Prompt
    rollout: Rollout
    sampler: Tensor
    advantage: float = 0.0
    old: Tensor | None = None
    """The trainer's before this step's first update. Unset until some pass has seen them."""
    reference: Tensor | None = None


def as_families(lessons: Sequence[Lesson]) -> list[Family]:
    return [(prompt, [lesson.rollout for lesson in own]) for prompt, own in groupby(lessons, lambda item: item.prompt)]


def teaches(lesson: Lesson, objective: Objective) -> bool:
    """Whether it can change the gradient. One that cannot still counts in the loss's denominator."""
    return bool(lesson.advantage) or objective.needs_every_rollout


def accumulate(stage: Stage[Any], objective: Objective, lessons: Sequence[Lesson]) -> Sums:
    """Leaves the gradient of the whole update in the masters, and returns this rank's sums for the metrics."""
    rollouts, tokens = stage.world.sum(len(lessons), sum(len(lesson.sampler) for lesson in lessons))
    totals = Totals(int(rollouts), int(tokens), stage.config.rollout.max_new_tokens)
    useful = [lesson for lesson in lessons if teaches(lesson, objective)]
    sums = Sums()
    done = 0
    for pack, real in stage.learner.packs(as_families(useful), stage.config.train.micro_batch_tokens):
        count = sum(len(own) for _, own in pack.families) if real else 0
        batch, done = useful[done : done + count], done + count
        if done < len(useful):
            stage.learner.prepare_to_accumulate()
        with recomputing_cheap_activations():
            scores = stage.policy(pack, stage.distribution, _BatchLoss(batch, objective, totals) if real else _NoLoss())
        stage.learner.backward(scores.loss)
        scores.loss.detach_()  # The graph's nodes would keep the heap's freed blocks apart through the next pass.
        if not real:
            continue
        for lesson, logprobs in zip(batch, scores.logprobs.split([len(item.sampler) for item in batch]), strict=True):
            if lesson.old is None:
                lesson.old = logprobs
            if lesson.reference is not None:
                sums["kl"] += float(objective.kl(lesson.reference - logprobs).sum())
        sums.add({"loss": scores.loss.item(), "entropy": scores.entropy.sum().item(), "tokens": len(scores.entropy)})
    stage.learner.finish_gradients()
    return sums


class _BatchLoss:
    """A micro-batch's share of the update's loss, in the form that the output head asks for."""

    def __init__(self, lessons: Sequence[Lesson], objective: Objective, totals: Totals) -> None:
        self._objective = objective
        self._lengths = [len(lesson.sampler) for lesson in lessons]
        self._sampler = torch.cat([lesson.sampler for lesson in lessons])
        self._old = self._sampler if objective.ratio_to_sampler else _join([lesson.old for lesson in lessons])
        self._reference = _join([lesson.reference for lesson in lessons])
        self._advantages = self._spread([lesson.advantage for lesson in lessons])
        self._weights = self._spread([objective.normaliser(length, totals) for length in self._lengths])
        self._sequence_log_ratio = torch.zeros_like(self._sampler)
        self.needs_preview = objective.whole_sequences and self._old is not None

    def preview(self, logprobs: Tensor) -> None:
        assert self._old is not None
        self._sequence_log_ratio = self._spread([float(p.mean()) for p in (logprobs - self._old).split(self._lengths)])

    def __call__(self, logprobs: Tensor, entropy: Tensor, chunk: slice) -> Tensor:
        # Until the first update the old policy is the policy, so it needs no pass of its own.
        old = logprobs.detach() if self._old is None else self._old[chunk]
        tokens = Tokens(logprobs, old, self._advantages[chunk], self._sequence_log_ratio[chunk])
        reference = None if self._reference is None else self._reference[chunk]
        losses = self._objective.token_losses(tokens, entropy, self._sampler[chunk], reference)
        return (losses * self._weights[chunk]).sum()

    def _spread(self, values: list[float]) -> Tensor:
        lengths = torch.tensor(self._lengths, device=self._sampler.device)
        return self._sampler.new_tensor(values).repeat_interleave(lengths)


class _NoLoss:
    """A filler's loss: zero, but joined to the graph so that its backward pass makes the usual collectives."""

    needs_preview = False

    def preview(self, logprobs: Tensor) -> None: ...

    def __call__(self, logprobs: Tensor, entropy: Tensor, chunk: slice) -> Tensor:
        return 0 * logprobs.sum()


def _join(parts: list[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if len(present) == len(parts) else None
