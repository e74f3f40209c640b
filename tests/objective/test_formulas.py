"""Each formula against values worked by hand."""

import math

import pytest
import torch

from covey.config.objective import ObjectiveConfig
from covey.objective import advantages, kl, losses
from covey.objective.normalisers import NORMALISERS, Totals
from covey.objective.objective import Objective
from covey.rewards.overlong import overlong_penalty

ESTIMATORS = [advantages.standardised, advantages.centred, advantages.leave_one_out]


def tokens(ratios, advantage, sequence_ratio=1.0):
    old = torch.full((len(ratios),), -2.0, dtype=torch.float64)
    logprobs = (old + torch.tensor(ratios, dtype=torch.float64).log()).requires_grad_()
    return losses.Tokens(logprobs, old, torch.full_like(old, advantage), torch.full_like(old, sequence_ratio).log())


def losses_and_slopes(batch, sampler=None, reference=None, entropy=None, **settings):
    objective = Objective.from_config(ObjectiveConfig(**settings))
    values = objective.token_losses(batch, entropy, batch.old_logprobs if sampler is None else sampler, reference)
    return pytest.approx(values.tolist()), pytest.approx(torch.autograd.grad(values.sum(), batch.logprobs)[0].tolist())


def test_advantages():
    rewards = [1.0, 0.0, 0.0, 3.0]  # Mean 1, sample standard deviation √2.
    assert advantages.centred(rewards) == [0, -1, -1, 2]
    assert advantages.standardised(rewards, 0) == pytest.approx([0, -0.70711, -0.70711, 1.41421], abs=1e-5)
    assert advantages.leave_one_out(rewards) == pytest.approx([1 - 3 / 3, 0 - 4 / 3, 0 - 4 / 3, 3 - 1 / 3])


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equal_rewards_give_exactly_zero(estimator):
    for reward in (0.1, 0.2, 0.35):
        for size in range(2, 17):
            assert advantages.estimate([reward] * size, estimator) == [0.0] * size


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_missing_reward_takes_no_part(estimator):
    first, last = estimator([1.0, 0.0])
    assert advantages.estimate([1.0, None, 0.0], estimator) == [first, 0.0, last]
    assert advantages.estimate([1.0, None], estimator) == [0.0, 0.0]


@pytest.mark.parametrize(
    ("settings", "advantage", "expected", "slopes"),
    [
        ({}, 2, [-1.0, -2.0, -2.4, -2.4], [-1.0, -2.0, 0, 0]),
        ({}, -1, [0.8, 1.0, 1.25, 6.0], [0, 1.0, 1.25, 6.0]),
        ({"name": "dapo"}, 2, [-1.0, -2.0, -2.5, -2.56], [-1.0, -2.0, -2.5, 0]),
        ({"dual_clip": 3}, -1, [0.8, 1.0, 1.25, 3.0], [0, 1.0, 1.25, 0]),
        ({"ratio_cap": 2}, -1, [0.8, 1.0, 1.25, 2.0], [0, 1.0, 1.25, 0]),
    ],
)
def test_clipping(settings, advantage, expected, slopes):
    assert losses_and_slopes(tokens([0.5, 1.0, 1.25, 6.0], advantage), **settings) == (expected, slopes)


def test_cispo_keeps_the_gradient_of_a_clipped_token():
    expected = [-0.5 * 2 * (-2 + math.log(0.5)), -5 * 2 * (-2 + math.log(6))]
    assert losses_and_slopes(tokens([0.5, 6.0], 2), name="cispo") == (expected, [-1.0, -10.0])


def test_gspo_clips_whole_sequences():
    assert losses_and_slopes(tokens([0.5, 6.0], 2, 1.0002), name="gspo") == ([-2.0004] * 2, [-2.0004] * 2)
    assert losses_and_slopes(tokens([0.5, 6.0], 2, 1.1), name="gspo") == ([-2.0008] * 2, [0, 0])


def test_truncated_importance_weights_are_constants():
    batch = tokens([1.0, 1.0], 1)
    sampler = batch.old_logprobs - torch.tensor([0.5, 10.0]).log()
    assert losses_and_slopes(batch, sampler, importance_cap=2) == ([-0.5, -2.0], [-0.5, -2.0])


def test_kl_and_entropy_terms():
    batch = tokens([1.0], 0)
    reference, entropy = batch.old_logprobs + math.log(2), torch.tensor([3.0], dtype=torch.float64)
    result = losses_and_slopes(batch, None, reference, entropy, kl_coef=0.1, entropy_coef=0.01)
    assert result == ([0.1 * (1 - math.log(2)) - 0.03], [0.1 * (1 - 2)])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("k3", [math.exp(-1), math.exp(3) - 4, math.exp(20) - 21]),
        ("low_var_kl", [math.exp(-1), 10, 10]),
        ("kl", [1, -3, -200]),
        ("abs", [1, 3, 200]),
        ("mse", [0.5, 4.5, 20000]),
    ],
)
def test_kl_estimators_stay_finite(name, expected):
    differences = torch.tensor([-1.0, 3.0, 200.0], requires_grad=True)
    values = kl.ESTIMATORS[name](differences)
    assert values.tolist() == pytest.approx(expected)
    assert torch.autograd.grad(values.sum(), differences)[0].isfinite().all()


def test_normalisers():
    totals = Totals(rollouts=4, tokens=50, max_new_tokens=20)
    weights = {name: normaliser(5, totals) for name, normaliser in NORMALISERS.items()}
    assert weights == {"sequence": 1 / 20, "token": 1 / 50, "constant": 1 / 80, "sum": 1 / 4}


def test_the_overlong_penalty_is_linear_over_its_share():
    assert [overlong_penalty(n, 100, 0.2) for n in (10, 80, 85, 100, 130)] == pytest.approx([0, 0, -0.25, -1, -1])
