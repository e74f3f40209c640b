"""Rewards that do what their completion says."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path


def _obey(text):
    if text == "loop":
        while True:
            time.sleep(0.01)
    if text == "raise":
        raise KeyError("no such thing")
    if text == "exit":
        sys.exit(3)
    if text == "die":
        os._exit(4)
    if text == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if text == "signals":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.kill(os.getpid(), number)
        return 1.0
    if text == "print":
        print("chatter")
        os.write(1, b"\x00\xff chatter")
        return float(len(sys.stdin.read()))
    if text == "random":
        return random.random() + hash("text") % 1000
    return {"none": None, "text": "good"}[text] if text in ("none", "text") else float(text)


def obey(completions, **_):
    return [_obey(text) for text in completions]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return _obey(solution_str)


def stuck(completions, answer):
    """Starts a child, says who they both are, and then holds the interpreter's lock."""
    child = subprocess.Popen(["sleep", "60"])
    Path(answer[0]).write_text(f"{os.getpid()} {child.pid}\n")
    return [sum(range(10**11))]
