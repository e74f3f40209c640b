"""The workloads, which both sides read from here so that they cannot drift apart."""

import random
import zlib
from dataclasses import dataclass
from typing import Any

GROUP_SIZE = 8
LEARNING_RATE = 1e-6

_PEOPLE = ["Ana", "Bilal", "Chen", "Dara", "Emeka", "Freya", "Goran", "Hana"]
_GOODS = ["apples", "bricks", "candles", "drums", "envelopes", "forks", "gloves", "hats"]


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    prompts_per_step: int
    sentences: int
    new_tokens: int
    trl_float32_batch: int
    """Completions in each of TRL's backward passes: the fastest that was found in float32 within 24 GiB."""

    def rows(self, steps: int) -> list[dict[str, Any]]:
        """Word problems that differ from their first word on."""
        return [
            {"prompt": [{"role": "user", "content": _problem(index, self.sentences)}]}
            for index in range(steps * self.prompts_per_step)
        ]


def _problem(index: int, sentences: int) -> str:
    rng = random.Random(index)
    facts = [
        f"{_PEOPLE[(index + n) % len(_PEOPLE)]} buys {rng.randint(11, 99)} {rng.choice(_GOODS)} "
        f"for {rng.randint(2, 9)} dollars each."
        for n in range(sentences)
    ]
    return " ".join([*facts, "How much do they spend in all?"])


def scatter(completions: list[Any], **_: Any) -> list[float]:
    """A reward that differs within every group, so that no group can be skipped."""
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("short", "HuggingFaceTB/SmolLM2-135M-Instruct", 4, sentences=5, new_tokens=128, trl_float32_batch=32),
        Workload("long", "HuggingFaceTB/SmolLM2-135M-Instruct", 2, sentences=82, new_tokens=64, trl_float32_batch=2),
    ]
}
