"""Each intervention changes what is sampled, and the trainer's replay gives the sampler's numbers."""

import threading
from concurrent.futures import Future

import pytest
import torch

from covey import Edit, Intervention, RunError
from covey.model.distribution import Distribution
from covey.model.pack import Pack
from covey.rollouts import LATENT, Insertion
from tests import tiny
from tests.model.test_parity import Weighted, gradients

both_paths = pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])


class Script(Intervention):
    """Calls `action` on each row at a length that differs between rows."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def steer(self, rows):
        for row in rows:
            if row.length == row.state.setdefault("due", row.rng.randint(1, 4)):
                row.state["due"] = None
                self.action(row)


class SoftTokens(Script):
    def __init__(self):
        super().__init__(lambda row: row.splice(self.vectors))
        self.vectors = torch.nn.Parameter(torch.randn(2, 32, generator=torch.Generator().manual_seed(0)))

    def replay(self, pack, vectors):
        spliced = pack.tokens == LATENT
        return vectors.index_put((spliced,), self.vectors.repeat(int(spliced.sum()) // 2, 1))


def sample_and_replay(policy, prompts=None, **changes):
    groups = policy.sample(prompts or tiny.make_prompts(), tiny.settings(**changes))
    scores = policy(Pack(tiny.families(groups), tiny.CPU), Distribution(), Weighted())
    sampled = [logprob for group in groups for rollout in group.rollouts for logprob in rollout.sampled_logprobs]
    torch.testing.assert_close(scores.logprobs, torch.tensor(sampled), atol=1e-4, rtol=0)
    scores.loss.backward()
    return [(group.prompt, rollout) for group in groups for rollout in group.rollouts]


@both_paths
@pytest.mark.parametrize("family", ["llama", "sliding"])
def test_forced_tokens_are_context_and_length_but_carry_no_loss(family, fast):
    policy = tiny.make_policy(family, fast, stop_ids=()).intervene(Script(lambda row: row.force([7, 8, 9])))
    for prompt, rollout in sample_and_replay(policy):
        [forced] = rollout.forced
        assert rollout.tokens[forced.at : forced.at + 3] == [7, 8, 9]
        assert (len(rollout.tokens), sum(rollout.sampled)) == (12, 9)
        expected = tiny.stock_logprobs(tiny.make_model(family), prompt, rollout)
        torch.testing.assert_close(torch.tensor(rollout.sampled_logprobs), expected, atol=1e-4, rtol=0)


def test_an_uncounted_run_may_outgrow_the_cache():
    policy = tiny.make_policy(stop_ids=()).intervene(Script(lambda row: row.force([7] * 50, counted=False)))
    assert {(len(rollout.tokens), sum(rollout.sampled)) for _, rollout in sample_and_replay(policy)} == {(62, 12)}


@both_paths
def test_spliced_vectors_are_replayed_with_gradients(fast):
    soft, prompts = SoftTokens(), tiny.make_prompts()
    prompts[0].splices.append(Insertion(len(prompts[0].tokens), 2, "latent"))
    prompts[0].tokens += [LATENT] * 2

    prompt, rollout = sample_and_replay(tiny.make_policy(fast=fast, stop_ids=()).intervene(soft), prompts)[0]

    assert (len(rollout.tokens), len(rollout.response)) == (14, 12)
    assert soft.vectors.grad.abs().min() > 0
    stock, ids = tiny.make_model(), torch.tensor(prompt.tokens + rollout.tokens)
    vectors = stock.get_input_embeddings()(ids.clamp(min=0)).index_put((ids == LATENT,), soft.vectors.repeat(2, 1))
    last = stock(inputs_embeds=vectors[None]).logits[0, -2].log_softmax(-1)[ids[-1]]
    assert rollout.logprobs[-1] == pytest.approx(last.item(), abs=1e-4)


@both_paths
def test_edits_are_replayed_and_survive_checkpointing(fast):
    def run(checkpoint_above):
        policy, prompts = tiny.make_policy(fast=fast, stop_ids=()), tiny.make_prompts()
        policy.intervene(Script(lambda row: row.edit(0, torch.sin))).network.checkpoint_above = checkpoint_above
        prompts[0].edits.append(Edit(0, 2, lambda state: 3 * state + 1))
        return sample_and_replay(policy, prompts)[0], gradients(policy)

    ((prompt, rollout), stored), (_, recomputed) = run(1e9), run(0)

    def by_hand(module, args, output):
        at = len(prompt.tokens) + rollout.edits[0].at
        output[0, 2], output[0, at] = 3 * output[0, 2] + 1, output[0, at].sin()

    stock = tiny.make_model().requires_grad_(False)
    stock.model.layers[0].register_forward_hook(by_hand)
    expected = tiny.stock_logprobs(stock, prompt, rollout)
    torch.testing.assert_close(torch.tensor(rollout.logprobs), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(recomputed, stored)


def test_an_edit_that_is_not_applied_stops_the_run():
    policy, prompts = tiny.make_policy(), tiny.make_prompts()
    prompts[0].edits.append(Edit(1, 2, torch.sin))
    layer = policy.network.layers[1]
    layer._call_impl = layer.forward
    with pytest.raises(RunError, match=r"due once each at layers \[1\], but were applied at \[\]"):
        policy.sample(prompts, tiny.settings())


@both_paths
def test_a_restart_sees_only_the_prompt_and_its_history(fast):
    policy = tiny.make_policy(fast=fast, stop_ids=()).intervene(Script(lambda row: row.restart([7, 8])))
    prompt, rollout = sample_and_replay(policy)[0]

    assert rollout.response[:2] == [7, 8]
    logits = tiny.make_model()(torch.tensor([prompt.tokens + rollout.response])).logits[0, -2]
    assert rollout.logprobs[-1] == pytest.approx(logits.log_softmax(-1)[rollout.tokens[-1]].item(), abs=1e-4)


@both_paths
def test_a_waiting_row_does_not_hold_up_the_others(fast):
    future, order = Future(), []

    class FirstWaits(Intervention):
        def steer(self, rows):
            for row in rows:
                if row.length == 2 and not order:
                    order.append("wait")
                    row.state["slow"] = True
                    row.wait(future)
                elif row.length == 12:
                    order.append("slow" if row.state else "quick")
                    if len(order) == 9:
                        threading.Timer(0.05, future.set_result, [None]).start()

    sample_and_replay(tiny.make_policy(fast=fast, stop_ids=()).intervene(FirstWaits()))
    assert order == ["wait", *["quick"] * 8, "slow"]
