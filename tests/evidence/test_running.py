import os
import signal
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

import covey
from covey.runs.settings import load_config
from evidence import __main__ as command
from evidence.control import ShuffledAdvantage
from evidence.data import prepare_data, split_path
from evidence.experiment import read_experiments
from evidence.results import read_results
from evidence.running import Runner
from evidence.weaver_step import dissect
from tests import tiny

NAMES = list(read_experiments())


def logged_groups(run):
    return [group for file in sorted(run.folder.glob("rollouts/*.jsonl")) for group in tiny.read_jsonl(file)]


def column(group, key):
    return [rollout[key] for rollout in group["rollouts"]]


def weights(run):
    [file] = run.final.glob("*.safetensors")
    return load_file(file)


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("name", [n if n == "grpo" else pytest.param(n, marks=pytest.mark.slow) for n in NAMES])
def test_an_experiment_runs_to_its_page_and_its_control_shuffles_the_advantages(name, shrunk, tmp_path, monkeypatch):
    experiment = shrunk(name)
    monkeypatch.setattr(command, "read_experiments", lambda: {name: experiment})
    arguments = [f"--{place}={tmp_path / place}" for place in ("runs", "results", "page")] + ["--seeds", "0"]

    assert command.main(arguments) == 0

    results = read_results(tmp_path / "results", experiment, "test")
    assert sorted(result.arm for result in results.values()) == sorted(["start", *experiment.arms])
    for result in results.values():
        assert [len(result.measures[measure.name]) for measure in experiment.measures] in ([4], [4, 4])
        assert fmean(next(iter(result.measures.values()))) == pytest.approx(result.summary["score"], abs=1e-4)
    page = (tmp_path / "page").read_text()
    assert f"Incomplete: {len(experiment.arms)} of {2 * len(experiment.arms)} runs" in page
    assert "rl, seed 0" in (tmp_path / "results" / f"{name}.svg").read_text()

    runner = Runner(experiment, tmp_path / "runs", tmp_path / "results")
    rl, control = runner.train("rl", 0), runner.train("control", 0)
    # Both arms sample their first step from the same weights with the same seed.
    first = list(zip(logged_groups(rl), logged_groups(control), strict=True))[:2]
    for true, shuffled in first:
        assert column(true, "reward") == column(shuffled, "reward")
        assert sorted(column(true, "advantage")) == pytest.approx(sorted(column(shuffled, "advantage")))
    assert any(column(true, "advantage") != column(shuffled, "advantage") for true, shuffled in first)
    assert not same(weights(rl), weights(control))

    monkeypatch.setattr(covey, "train", None)
    monkeypatch.setattr(covey, "evaluate", None)
    assert command.main(arguments) == 0


@pytest.mark.slow
def test_a_control_that_is_stopped_resumes_to_the_same_weights(shrunk, tmp_path, monkeypatch):
    experiment = shrunk("grpo").changed({"train.steps": 4})
    whole = Runner(experiment, tmp_path / "whole", tmp_path).train("control", 0)
    runner, shuffle, steps = Runner(experiment, tmp_path / "cut", tmp_path), ShuffledAdvantage.__call__, []

    def stop_once(self, rewards):
        steps.append(self._stage.step)
        if steps.count(2) == 1 and steps[-1] == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return shuffle(self, rewards)

    monkeypatch.setattr(ShuffledAdvantage, "__call__", stop_once)
    with pytest.raises(covey.Interrupted):
        runner.train("control", 0)
    before = len(steps)
    resumed = runner.train("control", 0)

    assert min(steps[before:]) >= 2
    assert same(weights(whole), weights(resumed))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["budget", "memgen-weaver"])
def test_rl_begins_from_the_weights_that_sft_left(name, shrunk, tmp_path):
    runner = Runner(shrunk(name).changed({"train.lr": 0.0}), tmp_path, tmp_path)
    start, still = weights(runner.train("start")), weights(runner.train("rl", 0))
    assert any(weight.any() for key, weight in start.items() if "lora_B" in key)
    assert same(start, still)


def test_equal_runs_share_a_name_and_changed_ones_do_not():
    weaver = read_experiments()["memgen-weaver"]
    renamed = weaver.model_copy(update={"name": "other", "about": "", "scoring": {}})
    faster = weaver.changed({"train.lr": 1.0})
    warmer = weaver.model_copy(update={"sft": weaver.sft | {"train.steps": 1}})

    assert weaver.run_name("start") == faster.run_name("start") != warmer.run_name("start")
    assert weaver.run_name("rl", 0) == renamed.run_name("rl", 0)
    assert len({each.run_name("rl", seed) for each in (weaver, faster, warmer) for seed in (0, 1)}) == 6


def test_the_demo_is_the_rl_arm_of_the_grpo_experiment(tmp_path):
    experiment = read_experiments()["grpo"]
    recipe, demo = load_config("grpo/demo")
    arm = load_config("grpo", [experiment.settings("rl", 0)])[1]
    scored = load_config("grpo", [experiment.scoring])[1]
    apart = {"recipe": True, "output": True, "eval": True, "data": {"train", "eval"}}
    assert demo.model_dump(exclude=apart) == arm.model_dump(exclude=apart)
    assert demo.eval.max_new_tokens == scored.eval.max_new_tokens

    def problems(file):
        return [(row["prompt"], row["answer"]) for row in tiny.read_jsonl(file)]

    recipe.write_demo_data(demo, tmp_path)
    folder = prepare_data(experiment, tmp_path / "evidence")
    assert problems(tmp_path / "train.jsonl") == problems(folder / "train.jsonl")
    assert problems(tmp_path / "eval.jsonl") == problems(folder / "test.jsonl")


@pytest.mark.parametrize("name", ["grpo", "budget"])
def test_no_arithmetic_is_in_two_splits(name, tmp_path):
    folder = prepare_data(read_experiments()[name], tmp_path)
    facts = {file.stem: {row.get("equation") for row in tiny.read_jsonl(file)} for file in folder.glob("*.jsonl")}
    prompts = {file.stem: {row["prompt"] for row in tiny.read_jsonl(file)} for file in folder.glob("*.jsonl")}
    for one, other in (("train", "tune"), ("train", "test"), ("tune", "test")):
        assert facts[one] and not facts[one] & facts[other]
    assert not prompts.get("warm", set()) & (prompts["tune"] | prompts["test"])


@pytest.mark.slow
def test_no_direction_is_in_two_splits(shrunk, tmp_path):
    folder = prepare_data(shrunk("maxact"), tmp_path)
    files = [split_path(folder, split) / "vecs.f32" for split in ("train", "tune", "test")]
    train, tune, test = (torch.frombuffer(bytearray(f.read_bytes()), dtype=torch.float32).view(-1, 32) for f in files)
    assert max((one @ other.T).max() for one, other in ((train, tune), (train, test), (tune, test))) < 0.999


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["grpo", "--seeds", "0,1", "train.lr=1"], "Add --split tune"),
        (["grpo", "--split=tune", "eval.limit=1"], "so that they can be paired"),
        (["maxakt"], "maxact"),
        (["grpo", "--arms", "grpo"], "no arm 'grpo'"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(arguments, message, tmp_path, capsys):
    assert command.main([f"--{place}={tmp_path / place}" for place in ("runs", "results", "page")] + arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_parts_of_a_small_weaver_step_add_up_and_follow_the_advantages(shrunk, tmp_path):
    row = dissect(Runner(shrunk("memgen-weaver"), tmp_path, tmp_path), ["train.lr=1e-5"])

    gains = [row[f"{part}/gain"] for part in ("project_in", "project_out", "queries", "lora")]
    assert min(gains) > 0
    assert [sum(gains), 10 * row["a tenth/gain"]] == pytest.approx([row["all/gain"]] * 2, rel=0.05)


@pytest.mark.slow
def test_a_new_arm_is_not_paired_with_the_start_of_another_sft_run(shrunk, tmp_path):
    Runner(shrunk("budget"), tmp_path / "first", tmp_path).run("test", "start")

    with pytest.raises(covey.UserError, match="begin from an SFT run"):
        Runner(shrunk("budget"), tmp_path / "second", tmp_path).run("test", "rl", 0)
