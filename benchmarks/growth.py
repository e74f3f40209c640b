"""How a step's time and memory grow: with ten times the prompts, and over 200 steps of a tiny model."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil

import covey
from benchmarks.measure import measure
from benchmarks.workloads import WORKLOADS, Workload, scatter
from tests import tiny

_FACTOR, _STEPS, _EVERY = 10, 200, 50


def compare_sizes(workload: Workload, steps: int) -> None:
    results = []
    for prompts in (workload.prompts_per_step, _FACTOR * workload.prompts_per_step):
        results.append(measure("covey", replace(workload, prompts_per_step=prompts), steps, "auto"))
        print("{} prompts a step: {step:.1f} s, {peak:.2f} GiB".format(prompts, **results[-1]))
    seconds, memory = (results[1][key] / results[0][key] for key in ("step", "peak"))
    print(f"{_FACTOR}× the prompts of `{workload.name}` take {seconds:.1f}× the time and {memory:.2f}× the memory.")


def watch_memory() -> None:
    resident = []

    def reward(completions: list[str], **_: object) -> list[float]:
        resident.append(psutil.Process().memory_info().rss / 2**20)
        return scatter(completions)

    with tempfile.TemporaryDirectory() as folder:
        covey.train(
            model={"name": tiny.save_model(Path(folder, "model"))},
            data=[{"prompt": f"What is {number} times 7?"} for number in range(1000)],
            rewards=[reward],
            reward_workers={"count": 0},
            rollout={"max_new_tokens": 32},
            train={"steps": _STEPS},
            output=Path(folder, "run"),
        )
    for step in range(_EVERY, _STEPS + 1, _EVERY):
        print(f"Step {step}: {resident[len(resident) * step // _STEPS - 1]:.0f} MiB resident")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("what", choices=["prompts", "steps"])
    parser.add_argument("--workload", choices=list(WORKLOADS), default="short", help="for `prompts`")
    parser.add_argument("--steps", type=int, default=1, help="timed steps for `prompts`, after one to warm up")
    options = parser.parse_args()
    if options.what == "prompts":
        compare_sizes(WORKLOADS[options.workload], options.steps)
    else:
        watch_memory()


if __name__ == "__main__":
    main()
