"""`make evidence`: runs what has no result yet, and writes docs/results.md."""

import argparse
import sys
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from pathlib import Path

from covey import Interrupted, RunError, UserError
from covey.config.text import parse_override
from covey.kit import suggest

from .experiment import SEEDS, START, Experiment, Settings, read_experiments
from .page import write_page

_ROOT = Path(__file__).parents[1]


def seeds(text: str) -> list[int]:
    return [int(seed) for seed in text.split(",")]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m evidence", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="EXPERIMENT|KEY=VALUE", help="all experiments if none; settings of the RL stage")
    add("--split", choices=("tune", "test"), default="test", help="where arms are scored (default: test)")
    add("--seeds", type=seeds, default=SEEDS, help="with commas between them (default: 0,1)")
    add("--arms", type=lambda text: text.split(","), help="of start, rl, control and any rival (default: all)")
    add("--page-only", action="store_true", help="run nothing")
    add("--runs", type=Path, default=_ROOT / "runs" / "evidence", help="the folder for data and weights")
    add("--results", type=Path, default=_ROOT / "evidence" / "results")
    add("--page", type=Path, default=_ROOT / "docs" / "results.md")
    return parser.parse_intermixed_args(arguments)


def choose(options: argparse.Namespace, known: dict[str, Experiment]) -> list[Experiment]:
    names = [word for word in options.words if "=" not in word]
    changes = _changes([word for word in options.words if "=" in word])
    if changes and options.split == "test":
        raise UserError(
            f"{next(iter(changes))}: settings are tried on the tuning split. Add --split tune, "
            "and write those that you keep into the experiment's file."
        )
    for name in names:
        if name not in known:
            raise UserError(f"There is no experiment '{name}'. {suggest(name, known)}")
    chosen = [known[name].changed(changes) for name in names or known]
    arms = {START, *(arm for experiment in chosen for arm in experiment.arms)}
    for arm in options.arms or ():
        if arm not in arms:
            raise UserError(f"--arms: there is no arm '{arm}'. {suggest(arm, sorted(arms))}")
    return chosen


def _changes(words: list[str]) -> Settings:
    changes: Settings = {}
    for word in words:
        key = word.partition("=")[0]
        if key.startswith(("eval.", "data.eval", "train.seed", "output.")):
            raise UserError(f"{key}: the experiment sets this alike for every arm, so that they can be paired.")
        changes[key] = reduce(getitem, key.split("."), parse_override(word))
    return changes


def run(options: argparse.Namespace, known: dict[str, Experiment]) -> None:
    chosen = choose(options, known)
    for experiment in [] if options.page_only else chosen:
        from .running import Runner

        runner = Runner(experiment, options.runs, options.results)
        arms = [arm for arm in experiment.arms if arm in (options.arms or experiment.arms)]
        if not arms and START not in options.arms:
            continue
        start = runner.run(options.split, START)
        for seed, arm in ((seed, arm) for seed in options.seeds for arm in arms):
            result = runner.run(options.split, arm, seed)
            for measure in experiment.measures:
                change = result.since(start, measure.name)
                print(
                    f"{experiment.name}, {arm}, seed {seed}: {measure.name} on {options.split} "
                    f"{change.difference:+.3f} ({change.low:+.3f} to {change.high:+.3f})",
                    flush=True,
                )
            write_page(options.page, known.values(), options.results)
    write_page(options.page, known.values(), options.results)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        run(parse(arguments), read_experiments())
    except (UserError, RunError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Interrupted as stop:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return 128 + stop.signal
    return 0


if __name__ == "__main__":
    sys.exit(main())
