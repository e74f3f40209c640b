"""Peak memory of a `budget` step on five long responses: `python -m benchmarks.long_responses TOKENS [--update-only]`.

The model is tiny and its vocabulary is Qwen's size, so what is measured is the cost of length and vocabulary.
`--update-only` trains on random responses without a reference pass, in about a third of the time.
"""

import json
import random
import resource
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import covey
from covey.recipes.budget.policy import BudgetPolicy
from tests import tiny

VOCABULARY = 151_936


def random_groups(policy, prompts, settings, seed):
    rng = random.Random(seed)
    drawn = (rng.choices(range(VOCABULARY), k=settings.max_new_tokens) for _ in range(settings.group_size))
    return [covey.Group(prompts[0], [covey.Rollout.given(tokens) for tokens in drawn])]


def main(tokens: int, update_only: bool) -> None:
    sampler = patch.object(BudgetPolicy, "sample", random_groups) if update_only else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, sampler:
        model = tiny.save_model(Path(scratch, "model"), vocab_size=VOCABULARY, max_position_embeddings=16_384)
        result = covey.train(
            "budget",
            {"objective.kl_coef": 0, "rollout.max_logprob_gap": 100} if update_only else {},
            model={"name": model, "dtype": "float32"},
            data=[{"prompt": "What is 6 times 7?", "answer": "42"}],
            budget={"tokens": tokens, "reserve": 0},
            # A random model's nucleus is most of the vocabulary, and sorting that would only make the run slow.
            rollout={"min_new_tokens": tokens, "max_new_tokens": tokens, "top_p": 1},
            rewards=[lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids]],
            train={"prompts_per_step": 1, "minibatches": 1, "steps": 1},
            output=Path(scratch, "run"),
        )
        [step] = result.metrics
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({key: step[key] for key in ("length", "grad_norm")} | {"peak_gb": peak / 1e9}))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--update-only" in sys.argv)
