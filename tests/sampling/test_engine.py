import pytest
import torch

from covey.errors import RunError, UserError
from covey.kernels.cpu import products
from covey.model.pack import Pack
from tests import tiny

MANY_STOPS = tuple(range(30))


def tokens(groups):
    return {group.prompt.id: [rollout.tokens for rollout in group.rollouts] for group in groups}


def test_a_rollout_depends_on_its_prompt_and_index_and_not_on_its_batch():
    policy, prompts = tiny.make_policy(stop_ids=MANY_STOPS), tiny.make_prompts((9, 14, 6, 20, 11))
    together = tokens(policy.sample(prompts, tiny.settings()))

    assert tokens(policy.sample(prompts[::-1], tiny.settings(max_rows=4))) == together
    assert tokens(policy.sample(prompts, tiny.settings(max_rows=2))) == together
    assert tokens(policy.sample(prompts[2:3], tiny.settings(group_size=2)))["2"] == together["2"][:2]
    assert tokens(tiny.make_policy(fast=False, stop_ids=MANY_STOPS).sample(prompts, tiny.settings())) == together
    assert tokens(policy.sample(prompts, tiny.settings(), seed=1)) != together


def test_every_stop_id_ends_a_response_and_is_trained_on():
    policy = tiny.make_policy(stop_ids=MANY_STOPS)
    [group] = policy.sample(tiny.make_prompts([8]), tiny.settings(group_size=24))
    stopped = [rollout for rollout in group.rollouts if rollout.stop == "stop"]

    assert len({rollout.tokens[-1] for rollout in stopped}) > 2
    for rollout in group.rollouts:
        assert not set(rollout.tokens[:-1]) & set(MANY_STOPS)
        assert (rollout.tokens[-1] in MANY_STOPS) == (rollout.stop == "stop")
        assert rollout.stop == "stop" or len(rollout.tokens) == 12
    trained = Pack([(group.prompt, stopped)], tiny.CPU).targets.tokens.tolist()
    assert trained == [token for rollout in stopped for token in rollout.tokens]


def test_masks_apply_alike_in_sampler_and_trainer():
    policy = tiny.make_policy(stop_ids=range(100))
    policy.banned_ids = tuple(range(200, 259))
    groups = policy.sample(tiny.make_prompts(), tiny.settings(min_new_tokens=5))
    rollouts = [rollout for group in groups for rollout in group.rollouts]

    assert min(len(rollout.tokens) for rollout in rollouts) == 6
    assert max(token for rollout in rollouts for token in rollout.tokens) < 200
    trained = policy(Pack(tiny.families(groups), tiny.CPU), policy.distribution(1.0)).logprobs
    torch.testing.assert_close(trained, torch.tensor([p for r in rollouts for p in r.logprobs]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("top_k", [0, 20])
@pytest.mark.parametrize("replay", [False, True])
def test_truncated_sampling_records_what_the_trainer_computes(replay, top_k):
    policy = tiny.make_policy()
    [group] = policy.sample(tiny.make_prompts([8]), tiny.settings(top_k=top_k, top_p=0.7, replay_truncation=replay))
    sampled = torch.tensor([logprob for rollout in group.rollouts for logprob in rollout.logprobs])
    untruncated = torch.cat([tiny.stock_logprobs(tiny.make_model(), group.prompt, r) for r in group.rollouts])

    trained = policy(Pack(tiny.families([group]), tiny.CPU), policy.distribution(1.0)).logprobs

    torch.testing.assert_close(trained, sampled, atol=1e-5, rtol=0)
    assert (sampled > untruncated + 0.1).all() if replay else torch.allclose(sampled, untruncated, atol=1e-5)


def test_greedy_decoding_equals_transformers():
    [prompt] = tiny.make_prompts([8])
    [group] = tiny.make_policy().sample([prompt], tiny.settings(temperature=0, group_size=1))
    expected = tiny.make_model().generate(torch.tensor([prompt.tokens]), max_new_tokens=12, do_sample=False)
    assert group.rollouts[0].tokens == expected[0, 8:].tolist()


def test_no_cache_or_packed_weight_survives_an_update(monkeypatch):
    monkeypatch.setattr(products, "_SMALLEST", 1)
    policy, prompts = tiny.make_policy(), tiny.make_prompts()
    before = tokens(policy.sample(prompts, tiny.settings()))
    policy.network.model.load_state_dict(tiny.make_model(seed=1).state_dict())

    after = tokens(policy.sample(prompts, tiny.settings()))

    assert after != before
    assert after == tokens(tiny.make_policy(seed=1, fast=False).sample(prompts, tiny.settings()))


def test_a_response_ends_with_the_models_context():
    policy = tiny.make_policy("gpt2", stop_ids=(), n_positions=16)
    [group] = policy.sample(tiny.make_prompts([10]), tiny.settings())

    assert [(len(rollout.tokens), rollout.stop) for rollout in group.rollouts] == [(6, "length")] * 3
    with pytest.raises(UserError, match="16 tokens, which leaves no room"):
        policy.sample(tiny.make_prompts([16]), tiny.settings())


@pytest.mark.parametrize("changes", [{}, {"top_p": 0.9}, {"temperature": 0}])
def test_a_broken_model_stops_the_sampler(changes):
    policy = tiny.make_policy()
    policy.network.decoder.norm.weight.data[0] = float("nan")
    with pytest.raises(RunError, match="not finite"):
        policy.sample(tiny.make_prompts(), tiny.settings(**changes))
