"""The examples run as their docstrings say, and the config reference is current."""

import json
import re
import runpy
import sys

import pytest

import covey
from covey import kit
from tests import tiny

EXAMPLES = tiny.ROOT / "examples"


def test_the_custom_reward_trains_as_a_script(tiny_model, tmp_path, monkeypatch, capsys):
    overrides = [f"model.name={tiny_model}", f"output.dir={tmp_path}", "train.steps=1"]
    monkeypatch.setattr(sys, "argv", ["custom_reward.py", *overrides])

    example = runpy.run_path(str(EXAMPLES / "custom_reward.py"), run_name="__main__")

    assert capsys.readouterr().out == "[0.0]\n"
    assert example["shows_work"](["3 x 4 = 12", "12"]) == [1, 0]


def test_the_calculator_trains_and_calculates(tiny_run, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    assert covey.train("examples/calculator.yaml", tiny_run, "train.steps=1").metrics[0]["logprob_gap"] < 1e-4

    calculate = runpy.run_path(str(EXAMPLES / "calculator.py"))["calculate"]
    asked = ["<calc>1.5 * 8</calc>", "<calc>1/0</calc>", "Done."]
    assert list(map(calculate, asked)) == ["12", "That divides by zero.", None]


def test_a_method_outside_the_package_trains_and_generates(tiny_run):
    file = EXAMPLES / "last_call.py"
    run = covey.train(f"{file}:LastCall", tiny_run, "last_call.after=3", "rollout.min_new_tokens=4").folder

    groups = tiny.read_jsonl(next((run / "rollouts").glob("*.jsonl")))
    advantages = {round(rollout["advantage"] * 3, 6) for group in groups for rollout in group["rollouts"]}
    assert {-3, 3} & advantages and advantages <= set(range(-3, 4))
    assert "\nThe answer is" in covey.generate(run, "a")[0].rollouts[0].text
    assert len(file.read_text().splitlines()) < 80


@pytest.mark.slow
def test_reasoning_gyms_scorer_pays_the_right_answer_and_trains(tiny_model, tmp_path, monkeypatch, capsys):
    pytest.importorskip("reasoning_gym")
    monkeypatch.setattr(sys, "argv", ["gym.py", str(tmp_path), f"model.name={tiny_model}", "train.steps=1"])

    example = runpy.run_path(str(EXAMPLES / "gym.py"), run_name="__main__")

    assert json.loads(capsys.readouterr().out)["comparison"]["n"] == 100
    row = example["distinct_rows"]()[0]
    replies = [[covey.Turn("assistant", text)] for text in (f"It is {row['answer']}.", "It is 1000.")]
    assert example["gym_score"](replies, [row["entry"]] * 2) == [1, 0]


def test_the_config_reference_is_current():
    generator = runpy.run_path(str(tiny.ROOT / "docs/generate_reference.py"))
    if generator["PAGE"].read_text(encoding="utf-8") != generator["render"]():
        pytest.fail("Run: python docs/generate_reference.py")


def test_the_guides_name_every_public_part_and_hook():
    def named(page):
        return set(re.findall(r"\w+", (tiny.ROOT / "docs" / page).read_text(encoding="utf-8")))

    hooks = {name for name in vars(covey.Recipe) if not name.startswith("_")} - {"build"}
    assert not {*covey.__all__, *hooks} - named("extending.md") - named("python.md")
    assert not {*kit.__all__} - named("kit.md")
