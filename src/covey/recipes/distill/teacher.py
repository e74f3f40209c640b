"""The teacher, and the reverse KL to it: log student − log teacher, at tokens that the student sampled."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from covey import Group, Hook, Policy, Sample, Stage, Task
from covey.kit import Learner, Reference, apply_rewards, interval, sample_held_out

from .config import DistillConfig

KL = "teacher_kl"


class Teacher:
    """Frozen, and sharded as the student is. Like the student, it reads a prompt once for its whole group."""

    def __init__(self, stage: Stage[DistillConfig]) -> None:
        self.model, config = stage.config.teacher_model, stage.config
        self._learner = Learner.build(
            lambda own, device: Policy.from_config(own.model, device, trained=False),
            config.model_copy(update={"model": self.model}),
            stage.world,
        )

    def reference(self, stage: Stage[DistillConfig]) -> Reference:
        """At the student's temperature and with its masks, so that the KL is zero when the two are one model."""
        distribution = stage.policy.distribution(stage.config.rollout.temperature)
        return lambda groups: self._learner.logprobs(groups, distribution, stage.config.train.micro_batch_tokens)

    def held_out_kl(self, stage: Stage[DistillConfig], task: Task) -> dict[str, Any]:
        """In nats a token, on one response to each prompt that is sampled as in training."""
        settings, rollout = stage.config.eval, stage.config.rollout
        rows = range(len(task))[: settings.limit][: settings.kl_limit]
        sampled = sample_held_out(stage, task, 1, rollout.temperature, rows, max_new_tokens=rollout.max_new_tokens)
        apply_rewards([], groups := list(sampled.values()))  # It closes any environments.
        scored = self.reference(stage)(groups).items()
        sums = stage.world.gather([(sum(stage.policy.choices(r)) - float(own.sum()), len(own)) for r, own in scored])
        length = fmean(count for _, count in sums)
        kl = fmean(total for total, _ in sums) / length
        # The delta method for a ratio of means: responses are independent, and their tokens are not.
        low, high = interval([kl + (total - kl * count) / length for total, count in sums])
        return {KL: kl, f"{KL}_low": low, f"{KL}_high": high}


class ReverseKl(Hook):
    """The advantage of each token, and the step's mean KL as a metric."""

    def __init__(self, weight: float) -> None:
        self._weight = weight

    def __call__(self, sample: Sample) -> Tensor:
        assert sample.reference is not None
        kl = sample.sampler - sample.reference
        sample.rollout.notes[KL] = float(kl.mean())
        return sample.advantage - self._weight * kl

    def after_step(self, stage: Stage[Any], groups: Sequence[Group]) -> dict[str, float]:
        scored = [(r.notes[KL], sum(r.trained)) for group in groups for r in group.rollouts if KL in r.notes]
        total, tokens = stage.world.sum(sum(kl * count for kl, count in scored), sum(count for _, count in scored))
        return {KL: total / tokens} if tokens else {}
