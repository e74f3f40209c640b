"""Linear layers with one input decode as one product. Only a GPU does so by default; here the CPU does too."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from covey.config.model import LoraConfig
from covey.model.adapters import add_lora
from covey.model.network import Network
from covey.policy.base import Policy
from covey.sampling import prepack, siblings
from tests import tiny


@pytest.fixture
def joining(monkeypatch, portable):
    return lambda: monkeypatch.setattr(prepack, "_JOINING", {"cpu"})


def sample(policy):
    groups = policy.sample(tiny.make_prompts(), tiny.settings())
    return torch.tensor([p for group in groups for rollout in group.rollouts for p in rollout.logprobs])


def addresses(policy):
    return [weight.data_ptr() for weight in policy.parameters()]


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_joined_weights_sample_alike_follow_updates_stay_put_and_are_saved(joining, family, tmp_path):
    policy, twin = tiny.make_policy(family), tiny.make_policy(family)
    expected = [sample(twin)]
    for weight in twin.parameters():
        weight.detach().mul_(1.5)
    expected.append(sample(twin))
    joining()

    torch.testing.assert_close(sample(policy), expected[0])
    placed, mlp = addresses(policy), policy.network.layers[0].mlp
    for weight in policy.parameters():
        weight.detach().mul_(1.5)
    torch.testing.assert_close(sample(policy), expected[1])
    assert addresses(policy) == placed
    assert mlp.up_proj.weight.data_ptr() == mlp.gate_proj.weight.data_ptr() + mlp.gate_proj.weight.nbytes
    policy.save(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), twin.network.stock.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj", "up_proj"]])
def test_merged_adapters_join_without_moving_the_base(joining, targets):
    model = add_lora(tiny.make_model("qwen3"), LoraConfig(rank=4, targets=targets))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.detach().normal_(std=0.1)
    policy = Policy(Network(model), tiny.make_tokenizer(), ())
    policy.network.use_fast_path(True)
    expected, placed = sample(policy), addresses(policy)
    joining()

    torch.testing.assert_close(sample(policy), expected)
    assert addresses(policy) == placed


def test_a_sibling_with_another_input_gets_its_own_result(portable):
    weights, (first, second) = [torch.randn(3, 4), torch.randn(2, 4)], torch.randn(2, 5, 4)
    one, other = siblings.join(weights, [None, None])

    torch.testing.assert_close([one(first), other(second)], [first @ weights[0].T, second @ weights[1].T])
    torch.testing.assert_close(one(first), first @ weights[0].T)
    assert siblings.join(weights, [torch.ones(3), None]) is None
