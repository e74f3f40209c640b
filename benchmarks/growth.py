"""How a step's time and memory grow: with ten times the prompts, and over 200 steps of a tiny model."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import psutil

import covey
from benchmarks import covey_side
from benchmarks.side import peak_gib
from benchmarks.workloads import WORKLOADS, Workload, scatter
from tests import tiny

_FACTOR, _STEPS, _EVERY = 10, 200, 50


def measure(workload: Workload, steps: int) -> tuple[float, float]:
    """The median step after the first, and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        timed = covey_side.run(workload, steps + 1, "auto", folder)[1:]
    return median(step["step_seconds"] for step in timed), peak_gib()


def compare_sizes(workload: Workload, steps: int) -> None:
    results = []
    for prompts in (workload.prompts_per_step, _FACTOR * workload.prompts_per_step):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results.append(process.submit(measure, replace(workload, prompts_per_step=prompts), steps).result())
        print("{} prompts a step: {:.1f} s, {:.1f} GiB".format(prompts, *results[-1]))
    seconds, memory = (large / small for small, large in zip(*results, strict=True))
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
