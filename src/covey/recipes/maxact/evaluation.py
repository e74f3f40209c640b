"""Scores the texts written for held-out directions, beside the corpus's best and two controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from covey import Progress, Prompt, Stage, Task
from covey.kit import derive_seed, estimate, interval, sample_held_out

from .bank import Entry, Record, random_directions
from .config import MaxactConfig
from .corpus import shuffled
from .injection import direction_of
from .sae import Sae
from .scorer import Scorer
from .task import DirectionTask

_FIRED = 1.0
"""A feature has fired if its activation exceeds this."""


@dataclass(frozen=True)
class _Outcome:
    """The best of a direction's samples, by each measure."""

    row: int
    record: Record
    text: str
    cosine: float
    projection: float
    shuffled: float | None
    """The cosine of the same texts with another direction of the same family."""
    blank: bool

    def score(self, measure: str) -> float | None:
        if measure == "cosine":
            return self.cosine
        return None if self.shuffled is None else self.cosine - self.shuffled


def evaluate(stage: Stage[MaxactConfig], task: Task) -> dict[str, Any]:
    config, settings = stage.config, stage.config.maxact.eval
    scorer = Scorer.of_run(stage.policy, config, stage.learner)
    sae = Sae(config.maxact.sae, scorer.width, scorer.layer) if config.maxact.sae else None
    count = min(len(task), config.eval.limit or len(task))

    single = _attempt(stage, scorer, task, count, 1, config.eval.temperature)
    row = estimate([o.score(settings.score) for o in single]) | {"metric": settings.score} | _summary(single, sae)
    row["distinct_texts"] = len({o.text for o in single}) / count
    if maxima := [o.record["corpus_max_cos"] for o in single if o.record.get("corpus_max_cos") is not None]:
        row["corpus_max"] = fmean(maxima)
    if (samples := config.eval.samples) > 1:
        best = _attempt(stage, scorer, task, count, samples, settings.temperature)
        measures = _mean("score", [s for o in best if (s := o.score(settings.score)) is not None]) | _summary(best, sae)
        row |= {f"best_of_{samples}/{name}": value for name, value in measures.items()}
    if settings.random:
        entries = [Entry(vector, {}) for vector in random_directions(settings.random, scorer.width, 1)]
        control = DirectionTask(entries, np.arange(len(entries)), stage.policy, config)
        outcomes = _attempt(stage, scorer, control, len(control), 1, config.eval.temperature)
        row |= _mean("random", [o.cosine for o in outcomes])
    return row


def _attempt(
    stage: Stage[MaxactConfig], scorer: Scorer, task: Task, count: int, samples: int, temperature: float
) -> list[_Outcome]:
    """The outcomes of the task's first `count` directions, from all ranks, in order."""
    strangers = _strangers([task.prompt(row, Progress()) for row in range(count)])
    groups = sample_held_out(stage, task, samples, temperature, range(count))
    readings = list(
        scorer.read([scorer.encode(rollout.text) for group in groups.values() for rollout in group.rollouts])
    )
    outcomes = []
    for number, (row, group) in enumerate(groups.items()):
        own, direction = readings[number * samples : (number + 1) * samples], direction_of(group.prompt)
        stranger = strangers.get(row)
        outcomes.append(
            _Outcome(
                row=row,
                record=group.prompt.row,
                text=group.rollouts[0].text,
                cosine=max(scorer.peak(reading, direction, "cosine") for reading in own),
                projection=max(scorer.peak(reading, direction, "dot") for reading in own),
                shuffled=None if stranger is None else max(scorer.peak(r, stranger, "cosine") for r in own),
                blank=not any(reading.counted.any() for reading in own),
            )
        )
    return sorted(stage.world.gather(outcomes), key=lambda outcome: outcome.row)


def _strangers(prompts: Sequence[Prompt]) -> dict[int, Tensor]:
    """For each row, another's direction: a fixed shuffle within each family, which leaves none in place."""
    families: dict[str | None, list[int]] = {}
    for row in shuffled(len(prompts), derive_seed("strangers")):
        families.setdefault(prompts[row].row.get("family"), []).append(row)
    cycles = [rows for rows in families.values() if len(rows) > 1]
    return {row: direction_of(prompts[rows[at - 1]]) for rows in cycles for at, row in enumerate(rows)}


def _summary(outcomes: Sequence[_Outcome], sae: Sae | None) -> dict[str, float]:
    row = _mean("shuffled", [o.shuffled for o in outcomes if o.shuffled is not None])
    row |= {"projection": fmean(o.projection for o in outcomes), "max_projection": max(o.projection for o in outcomes)}
    if len(families := {o.record.get("family") for o in outcomes}) > 1:
        for family in sorted(filter(None, families)):
            row[f"{family}/score"] = fmean(o.cosine for o in outcomes if o.record.get("family") == family)
    if known := [o for o in outcomes if o.record.get("corpus_max_proj") is not None]:
        row["beats_corpus"] = fmean(o.projection > o.record["corpus_max_proj"] for o in known)
    return row | (_feature_summary(known, sae) if sae else {})


def _feature_summary(outcomes: Sequence[_Outcome], sae: Sae) -> dict[str, float]:
    pairs = []
    for outcome in outcomes:
        feature = outcome.record.get("feature", -1)
        if feature in range(len(sae)) and (top := sae.activation(feature, outcome.record["corpus_max_proj"])):
            pairs.append((0.0 if outcome.blank else sae.activation(feature, outcome.projection), top))
    if not pairs:
        return {}
    return {
        "sae/n": len(pairs),
        "sae/norm_act": fmean(reached / top for reached, top in pairs),
        "sae/beats_corpus": fmean(reached > top for reached, top in pairs),
        "sae/fired": fmean(reached > _FIRED for reached, _ in pairs),
    }


def _mean(name: str, values: Sequence[float]) -> dict[str, float]:
    """With its 95% interval."""
    if not values:
        return {}
    low, high = interval(values)
    return {name: fmean(values), f"{name}_low": low, f"{name}_high": high}
