"""Runs one trainer on one workload, in a process of its own so that its peak memory is its own."""

import json
import resource
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.workloads import WORKLOADS
from covey.model.hardware import keep_freed_memory


def peak_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main(side: str, name: str, steps: str, dtype: str, micro_batch: str, result: str) -> None:
    keep_freed_memory()  # covey does this for itself, so TRL gets it too.
    with tempfile.TemporaryDirectory() as folder:
        if side == "covey":
            from benchmarks import covey_side

            rows = covey_side.run(WORKLOADS[name], int(steps), dtype, folder)
        else:
            from benchmarks import trl_side

            rows = trl_side.run(WORKLOADS[name], int(steps), dtype, folder, int(micro_batch))
    Path(result).write_text(json.dumps({"steps": rows, "peak_gib": peak_gib()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
