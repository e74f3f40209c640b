"""Whole runs: stages, adapters, the sweep and the commands."""

import json
import os
import signal

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import covey
from covey.recipes.budget.sweep import Outcome, measure
from covey.runs.settings import load_config
from covey.training.trainer import Trainer
from tests import tiny

MATH500 = tiny.SHARED / "data/math500/math500_RL.parquet"


@pytest.fixture
def both(budget_run, tmp_path):
    traces = [{"prompt": f"q{n}", "reasoning": "so " * n, "answer": str(n)} for n in range(1, 5)]
    return budget_run | {"budget.traces": str(tiny.write_jsonl(tmp_path / "traces.jsonl", traces))}


def test_following_and_utilisation_count_only_unaided_ends_within_the_budget():
    outcomes = [Outcome(1, 50, True), Outcome(0, 100, True), Outcome(1, 101, True), Outcome(1, 89, False)]

    assert measure(100, outcomes) == {
        "accuracy": 0.75,
        "accuracy_within": 0.25,
        "following": 0.5,
        "utilisation": 0.75,
        "length": 85,
    }
    assert measure(10, outcomes)["utilisation"] is None


def test_rl_follows_the_curriculum_with_two_updates_a_batch(budget_run):
    settings = {"budget.curriculum": [24, 16], "budget.mixed": [8], "budget.phase_steps": 1}
    trainer = tiny.make_trainer(budget_run, settings, recipe="budget")

    metrics, updates = tiny.step_gradients(trainer)
    later = [{prompt.budget for prompt in trainer.prompt().values()} for trainer.stage.step in (0, 1, 2)]

    assert len(updates) == 2
    assert metrics["logprob_gap"] < 1e-4
    assert later == [{24}, {16}, {8}]


def test_a_run_stopped_on_either_side_of_the_boundary_ends_as_a_whole_one(both, tmp_path, monkeypatch):
    whole = covey.train("budget/both", both, output=tmp_path / "whole")
    step = Trainer.step

    def step_and_signal(trainer, saved):
        taken = step(trainer, saved)
        os.kill(os.getpid(), signal.SIGUSR1)
        return taken

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step_and_signal)
        for taken in (1, 2, 3):
            with pytest.raises(covey.Interrupted):
                covey.train("budget/both", both)
            assert len(tiny.read_jsonl(tmp_path / "run/metrics.jsonl")) == taken
    resumed = covey.train("budget/both", both)

    assert [row["stage"] for row in whole.metrics] == ["sft", "sft", "rl", "rl"]
    assert whole.metrics[-1]["kl"] > 0
    assert tiny.untimed(resumed.metrics) == tiny.untimed(whole.metrics)
    ours, theirs = (load_file(result.final / "model.safetensors") for result in (resumed, whole))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("lora", "tied", "rows"), [(None, False, 259), (None, True, 300), (2, True, 259), (2, False, 259), (2, False, 300)]
)
def test_control_tokens_train_and_are_saved_with_the_model(both, tmp_path, lora, tied, rows):
    model = tiny.save_model(tmp_path / "model", tie_word_embeddings=tied, vocab_size=rows)
    settings = {"model.name": str(model), "train.weight_decay": 0} | ({"model.lora.rank": lora} if lora else {})
    recipe, config = load_config("budget/both", [both, settings])
    before = recipe.build(config, tiny.CPU).network.stock

    result = covey.train("budget/both", both, settings)

    tokenizer = AutoTokenizer.from_pretrained(result.final)
    assert tokenizer("\n<remaining>1/8</remaining>\n\n<remaining>7/8</remaining>\n")["input_ids"] == [259, 265]
    assert len(tokenizer) == 266
    after = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(result.final)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(stock, table)().weight for stock in (before, after))
        assert len(new) == max(rows, 266)
        assert not torch.equal(old[265], new[265])
        assert torch.equal(old[:259], new[:259]) == bool(lora)
    [group] = covey.generate(result.folder, "q", "budget.tokens=24")
    [rollout] = group.rollouts
    assert rollout.forced
    expected = tiny.stock_logprobs(after, group.prompt, rollout)
    torch.testing.assert_close(torch.tensor(rollout.sampled_logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_sft_teaches_ending_within_the_budget_and_the_commands_show_it(both, tmp_path, cli):
    rows = [{"prompt": "q", "reasoning": "so", "answer": "7"}]
    both |= dict.fromkeys(("budget.traces", "data.eval"), str(tiny.write_jsonl(tmp_path / "one.jsonl", rows)))
    settings = {"train.steps": 30, "train.lr": 1e-2, "train.schedule": "constant", "eval.budgets": [50]}

    result = covey.train("budget/both", both, settings, "stages.rl=null")

    start, end = result.evals
    assert (start["score"], end["score"], end["n"]) == (0, 1, 1)
    assert [end[f"{key}@50"] for key in ("accuracy", "following", "utilisation", "length")] == [1, 1, 48 / 50, 48]
    assert [plot.read_bytes()[:4] for plot in (result.folder / "sweeps").iterdir()] == [b"\x89PNG"] * 2

    status, out, err = cli(
        "eval", result.folder, "eval.budgets=[16,50]", "eval.score=following", "--no-compare", "--json"
    )
    swept = json.loads(out)
    assert (status, swept["following@16"], swept["following@50"], swept["score"]) == (0, 0, 1, 0.5)
    assert "96.0%" in err

    status, out, _ = cli("generate", result.folder, "q", "budget.tokens=50", "rollout.temperature=0", "--json")
    printed = json.loads(out)
    assert (status, printed["budget"], printed["forced_answer"]) == (0, 50, False)
    assert printed["completion"] == "<think>\nso\n</think>\n**Final Answer**\\boxed{7}"


@pytest.mark.skipif(not MATH500.exists(), reason="MATH-500 is not in this checkout")
@pytest.mark.slow
def test_math500_trains_and_evaluates_with_the_released_settings(tiny_model, tmp_path):
    sizes = {
        "train.prompts_per_step": 2,
        "train.steps": 1,
        "eval.limit": 2,
        "parallel.processes": 1,
        "reward_workers.count": 1,
        "rollout.max_new_tokens": 16,
    }

    result = covey.train(
        "budget/8ratio", sizes, model=tiny_model, data={"train": MATH500, "eval": MATH500}, output=tmp_path
    )

    [row] = result.metrics
    parts = [row[f"reward/{name}"] for name in ("accuracy", "final_answer", "within_limit")]
    assert row["reward"] == pytest.approx(0.7 * parts[0] + 0.15 * parts[1] + 0.15 * parts[2])
    assert row["sampled_tokens"] > 0
    assert [(row["stage"], row["n"], "following@4000" in row) for row in result.evals] == [
        ("start", 2, True),
        ("rl", 2, True),
    ]


def test_traces_without_an_sft_stage_are_refused(both):
    with pytest.raises(covey.UserError, match="budget/both"):
        covey.train("budget", both)


def test_a_row_with_an_unusable_budget_is_named(build):
    recipe, config, policy = build()

    with pytest.raises(covey.UserError, match=r"row 2: .* 'lots'"):
        recipe.generate(config, policy, ["a", {"prompt": "b", "budget": "lots"}])
