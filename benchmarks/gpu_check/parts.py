"""The parts of the check. As a program it runs one of them, and writes what that found."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu_check import parity, speed, steps
from benchmarks.gpu_check.findings import Findings
from covey.ranks.hardware import describe
from covey.ranks.world import local_device

PEERS = {"vllm": "sampling", "trl": "step", "trl-vllm": "step"}
"""Each with the part of covey's that does the same work."""
PARTS: dict[str, Callable[[Findings], None]] = {
    "parity": parity.check_qwen,
    "families": parity.check_families,
    "hybrid": parity.check_hybrid,
    "recipes": steps.check_recipes,
    "sharding": steps.check_sharding,
}
for _size in speed.STEPS:
    PARTS[f"sampling-{_size}"] = partial(speed.time_sampling, size=_size)
    PARTS[f"step-{_size}"] = partial(speed.time_step, size=_size)
    PARTS |= {f"{peer}-{_size}": partial(speed.time_peer, size=_size, peer=peer) for peer in PEERS}


def run(name: str, tiny: bool, vllm_python: str | None = None) -> dict[str, Any]:
    findings = Findings(local_device(), tiny, vllm_python)
    try:
        PARTS[name](findings)
    except Exception as error:  # Whatever goes wrong on a card is a finding, and the earlier ones are still wanted.
        traceback.print_exc()
        findings.require(f"{name} runs to its end", False, repr(error))
    machine = f"{describe(findings.device)}; torch {torch.__version__}, transformers {transformers.__version__}"
    passed = all(check["passed"] for check in findings.checks)
    return {"passed": passed, "tiny": tiny, "machine": machine, "checks": findings.checks, "figures": findings.figures}


if __name__ == "__main__":
    file, *arguments = json.loads(sys.argv[1])
    result = run(*arguments)
    if os.environ.get("RANK", "0") == "0":
        Path(file).write_text(json.dumps(result, indent=2))
    sys.exit(not result["passed"])
