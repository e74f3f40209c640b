from collections import Counter
from types import SimpleNamespace

import pytest

from covey import Group, Prompt, Rollout
from covey.kit import centred
from evidence.control import ShuffledAdvantage
from evidence.curves import smoothed
from evidence.experiment import read_experiments
from evidence.measures import agreement
from evidence.page import render
from evidence.results import Result, result_path
from evidence.verdict import verdict
from tests import tiny

EXPERIMENTS = read_experiments()


def right(count):
    return [1.0] * count + [0.0] * (100 - count)


def result(experiment, arm, seed, accuracy, insertions=100, prompts="same"):
    return Result(
        arm=arm,
        seed=seed,
        start=experiment.result_name("start"),
        settings=experiment.settings(arm, seed),
        prompts=prompts,
        measures={"accuracy": right(accuracy), "insertions": right(insertions)},
        summary={"n": 100},
        curve={},
        machine="an abacus",
    )


def arms(experiment, rl, control):
    """Each of `rl` and `control` has, for each seed, the counts of right answers and of insertions."""
    given = {("start", None): (50,)} | {("rl", s): v for s, v in enumerate(rl)}
    given |= {("control", s): v for s, v in enumerate(control)}
    return {key: result(experiment, *key, *counts) for key, counts in given.items()}


@pytest.mark.parametrize(
    ("name", "rl", "control", "expected"),
    [
        ("grpo", [(70,), (65,)], [(51,), (30,)], "RL helps"),
        ("grpo", [(70,), (52,)], [(50,), (50,)], "No gain shown: RL meets the goal on 1 of 2 seeds"),
        ("grpo", [(70,), (70,)], [(50,), (65,)], "No gain shown: the control meets the goal too, on 1 of 2 seeds"),
        ("grpo", [(70,), (70,)], [(50,)], "Incomplete: 3 of 4 runs"),
        ("grpo", [], [], "Not run"),
        ("memgen-trigger", [(50, 60), (49, 0)], [(50, 100), (30, 0)], "RL helps"),
        ("memgen-trigger", [(40, 0), (50, 99)], [(50,), (50,)], "No gain shown: RL meets the goal on 0 of 2 seeds"),
    ],
)
def test_rl_helps_only_if_it_does_on_both_seeds_and_the_control_on_neither(name, rl, control, expected):
    assert verdict(EXPERIMENTS[name], arms(EXPERIMENTS[name], rl, control)) == expected


def test_scores_on_other_prompts_are_not_paired():
    grpo = EXPERIMENTS["grpo"]
    with pytest.raises(ValueError, match="different prompts"):
        result(grpo, "rl", 0, 60, prompts="other").since(result(grpo, "start", None, 50), "accuracy")


def test_trials_and_superseded_runs_are_listed_and_give_no_verdict(tmp_path):
    grpo = EXPERIMENTS["grpo"]
    for split, experiment in (("tune", grpo), ("test", grpo.changed({"train.lr": 0.5}))):
        for key, own in arms(experiment, [(70,), (70,)], [(50,), (50,)]).items():
            own.write(result_path(tmp_path, experiment, split, *key))

    page = render([grpo], tmp_path)

    assert "| higher accuracy |  |  | Not run |" in page
    tried, superseded = page.split("Tried on the tuning split")[1].split("Also scored on the test split")
    assert "| rl | 1 | none | accuracy 0.500 to 0.700, +0.200 (" in tried
    assert "| rl | 1 | `train.lr=0.5` | accuracy 0.500 to 0.700, +0.200 (" in superseded


def test_the_overview_gives_each_seeds_change(tmp_path):
    grpo = EXPERIMENTS["grpo"]
    for key, own in arms(grpo, [(70,), (65,)], [(50,), (49,)]).items():
        own.write(result_path(tmp_path, grpo, "test", *key))

    assert "| higher accuracy | +0.20, +0.15 | +0.00, -0.01 | RL helps |" in render([grpo], tmp_path)


def test_the_results_page_is_current():
    written = (tiny.ROOT / "docs/results.md").read_text(encoding="utf-8")
    if written != render(EXPERIMENTS.values(), tiny.ROOT / "evidence/results"):
        pytest.fail("Run: make evidence ARGS=--page-only")


def test_the_control_gives_the_best_reward_to_every_rollout_alike():
    stage = SimpleNamespace(
        step=0, config=SimpleNamespace(train=SimpleNamespace(seed=0)), world=SimpleNamespace(rank=0)
    )
    shuffled, winners = ShuffledAdvantage(centred, stage), Counter()
    for stage.step in range(100):
        winners.update(shuffled([1, 0, 0, 0]).index(0.75) for _ in range(10))
    assert all(200 < winners[place] < 300 for place in range(4))


@pytest.mark.parametrize(
    ("text", "agrees"),
    [
        ("<think>It is red.</think><answer>Red</answer>", 1),
        ("<think>It is red.</think><answer>blue</answer>", 0),
        ("<think>Not red, but Blue.</think><answer>blue</answer>", 1),
        ("<think>It is coloured.</think><answer>red</answer>", 0),
        ("<think>It is red.</think>", 0),
        ("It is red. <answer>red</answer>", 0),
    ],
)
def test_an_answer_agrees_with_the_colour_that_its_reasoning_names_last(text, agrees):
    assert agreement(Group(Prompt("0", [0]), [Rollout.given([0], text)])) == agrees


def test_a_curve_is_the_mean_of_the_last_five_steps_that_have_a_value():
    assert smoothed([6, None, 0, 0, 0, 0]) == [6, 6, 3, 2, 1.5, 0]
