import pytest

from covey.recipes.maxact.sentences import sentences
from tests import tiny


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """Settings for a four-layer model and a small corpus. The byte tokenizer needs a marker of one byte."""
    folder = tmp_path_factory.mktemp("maxact")
    return {
        "model.name": str(tiny.save_model(folder / "model", num_hidden_layers=4)),
        "model.dtype": "float32",
        "model.lora.rank": 4,
        "data.train": str(tiny.write_jsonl(folder / "corpus.jsonl", [{"text": text} for text in sentences(60)])),
        "rollout": {"group_size": 3, "min_new_tokens": 2, "max_new_tokens": 6},
        "train": {"prompts_per_step": 3, "steps": 2, "lr": 1e-2},
        "maxact": {"read_layer": 2, "marker": "?", "instruction": "Write.", "eval": {"random": 0}},
        "eval.samples": 1,
        "maxact.bank": {"clusters": 0, "activations": 40, "held_out": 6, "target_tokens": [3, 5]},
    }


@pytest.fixture
def settings(common, tmp_path):
    return {**common, "output.dir": str(tmp_path / "run")}
