"""The shipped experiments, shrunk to tiny random models and a few rows."""

import pytest

from evidence.experiment import read_experiments
from tests import tiny, tiny_vision

SIGNAL = f"{tiny.ROOT}/tests/rewards/tiny_rewards.py:letters"
"""A random model is never right, so this gives its groups unequal rewards."""

_PICTURES = {"model.processor_kwargs": {}, "media.max_frame_pixels": 3136, "media.max_pixels": 3136}
_COMMON = {
    "vision-r1": _PICTURES,
    "care": _PICTURES,
    "memgen": {"memory.delimiters": "abcdefghijklmnopqrstuvwxyz"},
    "maxact": {"maxact.read_layer": 1, "maxact.inject_layer": 0, "maxact.marker": "?", "maxact.instruction": "Say."},
}


@pytest.fixture
def shrunk(tiny_model):
    def shrunk(name):
        experiment = read_experiments()[name]
        recipe = experiment.recipe
        model = tiny_vision.model_folder("qwen2_5_vl") if recipe in ("vision-r1", "care") else tiny_model
        common = {"model.name": str(model), "model.dtype": "float32", "reward_workers.count": 0}
        short = {"train.steps": 2, "train.prompts_per_step": 2, "train.lr": 1e-2}
        rewards = {"maxact": [], "care": ["accuracy", SIGNAL]}.get(recipe, [SIGNAL])
        rl = short | {"rewards": rewards, "rollout.group_size": 4, "rollout.max_new_tokens": 8}
        sizes = {split: 40 if (recipe, split) == ("maxact", "train") else 4 for split in experiment.data.sizes}
        changes = {
            "data": experiment.data.model_copy(update={"sizes": sizes}),
            "common": experiment.common | common | _COMMON.get(recipe, {}),
            "sft": experiment.sft and experiment.sft | short,
            "rl": experiment.rl | rl,
            "scoring": experiment.scoring | {"eval.max_new_tokens": 8, "eval.reward": SIGNAL},
        }
        return experiment.model_copy(update=changes)

    return shrunk
