"""Peak memory of one `budget` step on five long responses: `python -m benchmarks.long_responses TOKENS`.

The model is tiny and its vocabulary is Qwen's size, so what is measured is the cost of length and vocabulary.
"""

import json
import resource
import sys
import tempfile
from pathlib import Path

import covey
from tests import tiny

VOCABULARY = 151_936


def main(tokens: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        result = covey.train(
            "budget",
            model={
                "name": tiny.save_model(Path(scratch, "model"), vocab_size=VOCABULARY, max_position_embeddings=16_384),
                "dtype": "float32",
            },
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
    print(json.dumps({key: step[key] for key in ("length", "grad_norm", "logprob_gap")} | {"peak_gb": peak / 1e9}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
