"""What an experiment's results show, by a rule that is fixed before they exist."""

from collections.abc import Mapping

from covey.kit import Comparison

from .experiment import CONTROL, RL, SEEDS, START, Experiment, Measure
from .results import Result

Arms = Mapping[tuple[str, int | None], Result]
"""By arm and seed. The starting point has no seed."""


def current_arms(experiment: Experiment, results: Mapping[str, Result]) -> Arms:
    """Those that ran under the experiment's present settings."""
    keys = [(START, None), *((arm, seed) for arm in experiment.arms for seed in SEEDS)]
    return {key: results[name] for key in keys if (name := experiment.result_name(*key)) in results}


def meets(measure: Measure, change: Comparison) -> bool:
    if measure.goal == "fall":
        return change.high < 0
    return change.low > (-measure.margin if measure.goal == "hold" else 0)


def verdict(experiment: Experiment, arms: Arms) -> str:
    wanted = [(arm, seed) for arm in experiment.arms for seed in SEEDS]
    if (START, None) not in arms or not (done := sum(key in arms for key in wanted)):
        return "Not run"
    if done < len(wanted):
        return f"Incomplete: {done} of {len(wanted)} runs"

    def successes(arm: str) -> int:
        start = arms[START, None]
        return sum(all(meets(m, arms[arm, seed].since(start, m.name)) for m in experiment.measures) for seed in SEEDS)

    if (count := successes(RL)) < len(SEEDS):
        return f"No gain shown: RL meets the goal on {count} of {len(SEEDS)} seeds"
    if count := successes(CONTROL):
        return f"No gain shown: the control meets the goal too, on {count} of {len(SEEDS)} seeds"
    return "RL helps"
