import string

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def side_models(tmp_path_factory):
    """A weaver and a trigger, whose widths differ from each other's and from the reasoner's 32."""
    return {
        "memory.weaver.name": str(tiny.save_model(tmp_path_factory.mktemp("weaver"), "qwen3", seed=1, hidden_size=48)),
        "memory.trigger.name": str(tiny.save_model(tmp_path_factory.mktemp("trigger"), seed=2, hidden_size=16)),
    }


@pytest.fixture
def memgen_run(tiny_run, side_models):
    """Letters are delimiters, so that a random model writes many."""
    memory = {"prompt_latents": 3, "inference_latents": 2, "max_insertions": 2, "delimiters": string.ascii_letters}
    return (
        tiny_run | side_models | {f"memory.{key}": value for key, value in memory.items()} | {"reward_workers.count": 0}
    )
