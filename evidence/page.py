"""Writes the results page. Its figures come from the result files, and its fixed text from `page.md`."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from string import Template

from covey.kit import Comparison

from .experiment import CONTROL, RL, SEEDS, START, Experiment, Measure
from .results import Result, read_results
from .verdict import Arms, current_arms, verdict

_BESIDE = ("cut_off", "length", "shuffled", "following")
"""Numbers of an evaluation row that can explain a change in the measure."""


def write_page(page: Path, experiments: Iterable[Experiment], results: Path) -> None:
    from .curves import draw_curves

    experiments = list(experiments)
    for experiment in experiments:
        arms = current_arms(experiment, read_results(results, experiment, "test"))
        picture = page.parent / _picture(experiment)
        if len(arms) > 1:
            counted = any(measure.name == "insertions" for measure in experiment.measures)
            draw_curves(picture, arms, ["reward", "insertions" if counted else "length"])
        else:
            picture.unlink(missing_ok=True)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(render(experiments, results), encoding="utf-8")


def render(experiments: Iterable[Experiment], results: Path) -> str:
    overview, sections = [], []
    for experiment in experiments:
        tested, tuned = (read_results(results, experiment, split) for split in ("test", "tune"))
        arms = current_arms(experiment, tested)
        goals = "; ".join(map(_goal, experiment.measures))
        changes = [_changes(experiment, arms, arm) for arm in (RL, CONTROL)]
        overview.append([f"[{experiment.name}](#{experiment.name})", goals, *changes, verdict(experiment, arms)])
        sections += [f"## {experiment.name}", _wrap(experiment.about), *_report(experiment, arms)]
        sections += _trials("Tried on the tuning split:", experiment, tuned, tuned)
        current = {experiment.result_name(*key) for key in arms}
        others = {name: result for name, result in tested.items() if name not in current}
        sections += _trials("Also scored on the test split, and left out of the verdict:", experiment, others, tested)
    frame = Template(Path(__file__).with_name("page.md").read_text(encoding="utf-8"))
    heads = ["Experiment", "Goal", "RL's change, by seed", "The control's", "Result"]
    return frame.substitute(overview=_table(heads, overview), sections="\n\n".join(sections))


def _changes(experiment: Experiment, arms: Arms, arm: str) -> str:
    start, results = arms.get((START, None)), [arms[arm, seed] for seed in SEEDS if (arm, seed) in arms]
    if not start or not results:
        return ""
    return "; ".join(
        ", ".join(f"{result.since(start, measure.name).difference:+.2f}" for result in results)
        for measure in experiment.measures
    )


def _report(experiment: Experiment, arms: Arms) -> Iterator[str]:
    if len(arms) < 2 or (START, None) not in arms:
        yield "**Not run.** There is no result on the test split."
        return
    start = arms[START, None]
    missing = [f"{arm} with seed {seed}" for arm in experiment.arms for seed in SEEDS if (arm, seed) not in arms]
    machines = "; ".join(sorted({result.machine for result in arms.values()}))
    minutes = sum(seconds or 0 for result in arms.values() for seconds in result.curve.get("step_seconds", ())) / 60
    absent = f"Not run: {', '.join(missing)}. " if missing else ""
    yield _wrap(
        f"**{verdict(experiment, arms)}.** {absent}"
        f"The test split has {start.summary['n']:.0f} prompts. The training steps took {minutes:.0f} min on {machines}."
    )
    for measure in experiment.measures:
        beside = [key for key in _BESIDE if key in start.summary and measure is experiment.measures[0]]
        rows = []
        for (arm, seed), result in arms.items():
            change = None if arm == START else result.since(start, measure.name)
            lead = arms[RL, seed].since(result, measure.name) if arm not in (START, RL) and (RL, seed) in arms else None
            row = [arm, "" if seed is None else str(seed), f"{fmean(result.measures[measure.name]):.3f}"]
            row += [_change(change), f"{change.p_value:.2g}" if change else "", _change(lead)]
            rows.append(row + [f"{result.summary[key]:.3g}" for key in beside])
        heads = ["Arm", "Seed", measure.name.capitalize(), "Change from the start", "p", "RL less this arm"]
        yield _table(heads + [f"`{key}`" for key in beside], rows)
    yield f"![Training curves of {experiment.name}]({_picture(experiment)})"


def _trials(title: str, experiment: Experiment, shown: Mapping[str, Result], every: Mapping[str, Result]) -> list[str]:
    rows = []
    for result in shown.values():
        if result.arm == START or not (start := every.get(result.start)):
            continue
        present = experiment.settings(result.arm, result.seed)
        keys = [key for key in present | result.settings if result.settings.get(key) != present.get(key)]
        own = result.settings
        differences = [f"`{key}={json.dumps(own[key])}`" if key in own else f"`{key}` unset" for key in keys]
        differences += ["another starting point or scoring"] * (result.start != experiment.result_name(START))
        changes = [
            f"{name} {fmean(start.measures[name]):.3f} to {fmean(values):.3f}, {_change(result.since(start, name))}"
            for name, values in result.measures.items()
        ]
        rows.append([result.arm, str(result.seed), ", ".join(differences) or "none", "; ".join(changes)])
    return [title, _table(["Arm", "Seed", "Settings that differ", "Result"], sorted(rows))] if rows else []


def _goal(measure: Measure) -> str:
    if measure.goal == "hold":
        return f"{measure.name} loses less than {measure.margin:g}"
    return f"{'higher' if measure.goal == 'rise' else 'fewer'} {measure.name}"


def _change(change: Comparison | None) -> str:
    return f"{change.difference:+.3f} ({change.low:+.3f} to {change.high:+.3f})" if change else ""


def _picture(experiment: Experiment) -> str:
    return f"results/{experiment.name}.svg"


def _wrap(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False, break_long_words=False)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])
