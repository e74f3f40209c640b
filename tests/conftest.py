import os

# Tiny models gain nothing from threads, and test processes run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Expected values are tensors on the CPU.
if not {"COVEY_TEST_GPU", "COVEY_TEST_VLLM"} & os.environ.keys():
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny Llama."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def tiny_run(tiny_model, tmp_path):
    """Settings for a run that takes a moment."""
    rows = [{"prompt": f"What is {n} + {n * n}?", "answer": str(n + n * n + n % 2)} for n in range(12)]
    return {
        "model.name": str(tiny_model),
        "model.dtype": "float32",
        "data.train": str(tiny.write_jsonl(tmp_path / "train.jsonl", rows)),
        "rewards": [f"{tiny.ROOT}/tests/rewards/tiny_rewards.py:letters"],
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 10,
        "train.prompts_per_step": 4,
        "train.steps": 2,
        "train.lr": 1e-3,
        "output.dir": str(tmp_path / "run"),
    }


@pytest.fixture
def portable(monkeypatch):
    """Turns the compiled CPU kernels off, so that the code which other devices use is what runs."""
    monkeypatch.setattr("covey.kernels.cpu.library.load_library", lambda dtype: None)


@pytest.fixture
def cli(capsys):
    """Runs `covey` in this process, and returns its status, standard output and standard error."""
    import logging

    from covey.cli import main

    def run(*arguments):
        # Without pytest's handlers in view, covey sets up its own, as it does for a user.
        logger = logging.getLogger("covey")
        logger.handlers.clear()
        logger.propagate = False
        try:
            with pytest.raises(SystemExit) as stopped:
                main([str(argument) for argument in arguments])
        finally:
            logger.handlers.clear()
            logger.propagate = True
        return stopped.value.code or 0, *capsys.readouterr()

    return run
