"""Runs in other processes, which a test can hold at a step and then disturb."""

import json
import sys
import time

import torch
from safetensors.torch import load_file

import covey
from tests import tiny

COVEY = [sys.executable, "-m", "covey"]
_REWARD = """
import pathlib, time

def letters(completion_ids, **_):
    here = pathlib.Path(__file__).parent
    while (here / "hold").exists() and (here / "run/metrics.jsonl").read_text():
        (here / "held").touch()
        time.sleep(0.05)
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]
"""


def write_job(settings, folder, **changes):
    """A config of four steps, whose second waits for as long as `folder / "hold"` exists."""
    (folder / "reward.py").write_text(_REWARD)
    (folder / "hold").touch()
    own = {"rewards": [f"{folder}/reward.py:letters"], "train.steps": 4, "train.epsilon": 1e-3}
    (folder / "job.yaml").write_text(json.dumps({**settings, **own, "output.dir": str(folder / "run"), **changes}))
    return folder / "job.yaml"


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"nothing happened in {seconds} s"
        time.sleep(0.1)


def assert_equals_an_uninterrupted_run(folder, tolerance):
    straight = covey.train(folder / "job.yaml", "parallel.processes=1", f"output.dir={folder}/straight")
    weights = [load_file(final / "model.safetensors") for final in (folder / "run/final", straight.final)]
    assert [row["step"] for row in tiny.read_jsonl(folder / "run/metrics.jsonl")] == [1, 2, 3, 4]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
