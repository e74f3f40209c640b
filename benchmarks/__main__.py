"""Times covey and TRL side by side, and prints a Markdown table."""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.floor import peak_flops, step_flops
from benchmarks.workloads import GROUP_SIZE, WORKLOADS, Workload
from covey.model.hardware import compute_dtype
from covey.training.world import local_device

_PHASES = ("sample", "train", "optimizer")


def measure(side: str, workload: Workload, steps: int, dtype: str, micro_batch: int) -> dict[str, Any]:
    """The timed steps, after one to warm up, and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        arguments = [side, workload.name, steps + 1, dtype, micro_batch, result]
        subprocess.run([sys.executable, "-m", "benchmarks.side", *map(str, arguments)], stdout=sys.stderr, check=True)
        measured = json.loads(result.read_text())
    for step in measured["steps"]:
        if (
            step["sampled_tokens"] != workload.prompts_per_step * GROUP_SIZE * workload.new_tokens
            or step["signal"] != 1
        ):
            raise SystemExit(f"{side} did not do the whole of `{workload.name}`: {step}")
    timed = measured["steps"][1:]
    seconds = [step["step_seconds"] for step in timed]
    phases = {phase: median(step[f"{phase}_seconds"] for step in timed) for phase in _PHASES}
    summary = {"step": median(seconds), "range": (min(seconds), max(seconds)), "peak": measured["peak_gib"], **phases}
    print(f"{side} on {workload.name}: {summary}", file=sys.stderr)
    return summary


def describe(workload: Workload, side: str, result: dict[str, Any], floor: float) -> str:
    step = "{:.1f} s ({:.1f} to {:.1f})".format(result["step"], *result["range"])
    cells = [f"`{workload.name}`", side, step, *(f"{result[phase]:.1f} s" for phase in _PHASES)]
    return "| " + " | ".join([*cells, f"{result['peak']:.1f} GiB", f"{floor / result['step']:.0%}"]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto", help="for both sides")
    parser.add_argument("--trl-micro-batch", type=int, help="completions in each of TRL's backward passes")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")

    device = local_device()
    precision = compute_dtype(options.dtype, device)
    dtype, speed = str(precision).removeprefix("torch."), peak_flops(precision, device)
    table = ["| Workload | Trainer | Step | Sampling | Training | Optimiser | Peak memory | Share of floor |"]
    table.append("|---" * 8 + "|")
    verdicts = []
    for workload in (WORKLOADS[name] for name in options.workloads):
        floor, whole = step_flops(workload) / speed, workload.prompts_per_step * GROUP_SIZE
        micro_batch = options.trl_micro_batch or (workload.trl_float32_batch if dtype == "float32" else whole)
        ours, theirs = (measure(side, workload, options.steps, dtype, micro_batch) for side in ("covey", "trl"))
        table += [describe(workload, "covey", ours, floor), describe(workload, "TRL", theirs, floor)]
        faster, memory = theirs["step"] / ours["step"], ours["peak"] / theirs["peak"]
        verdicts.append(
            f"`{workload.name}`: {faster:.2f}× TRL's speed in {memory:.0%} of its memory. The floor is {floor:.1f} s. "
            f"TRL took {micro_batch} completions in each backward pass."
        )
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "trl"))
    print("\n".join([f"{hardware}, {dtype}, {speed / 1e9:.0f} GFLOP/s; {versions}", "", *table, "", *verdicts]))
    if device.type == "cpu":
        print("On CPU, TRL also runs its output head over prompt positions, so some of this lead is lost on a GPU.")


if __name__ == "__main__":
    main()
