"""Run under `torchrun`: takes a step for each case, and saves the first rank's metrics and gradients."""

import json
import sys

import torch

from covey.training.world import joined
from tests import tiny

if __name__ == "__main__":
    base, cases, output = json.loads(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3]
    with joined() as world:
        results = []
        for case in cases:
            trainer = tiny.make_trainer(base, *case, world=world)
            results.append([tiny.step_gradients(trainer) for _ in range(2)])
        if world.is_main:
            torch.save(results, output)
