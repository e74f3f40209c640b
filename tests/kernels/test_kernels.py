"""Each kernel against its definition in float64."""

import pytest
import torch
from torch.nn.functional import linear
from transformers import LlamaConfig, SmolVLMVisionConfig
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP, Qwen2RMSNorm
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionAttention

from covey.kernels import table
from covey.kernels.cpu import attention as compiled, products
from covey.kernels.cpu.library import Library, library_for
from covey.kernels.modules import use_kernels
from covey.model.attention import PackAttention, use_tower_attention
from covey.model.distribution import Distribution
from covey.model.pack import Pack, Targets
from covey.rollouts import Prompt, Rollout
from covey.sampling.draw import draw_from_logits
from tests import tiny

HEADS = [(9, 3, 64), (4, 4, 16), (4, 2, 128), (50, 1, 48), (2, 1, 256)]


def assert_near(ours, exact, dtype):
    """Within a few roundings of the largest value."""
    for own, wanted in zip(ours, exact, strict=True):
        bound = float(wanted.detach().abs().max()) * (1e-5 if dtype == torch.float32 else 2e-2)
        torch.testing.assert_close(own.double(), wanted, atol=bound, rtol=0)


def with_gradients(function, inputs, weights=()):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    direction = torch.arange(output.numel()).remainder(7).sub(3).view(output.shape).to(output.dtype)
    return [output, *torch.autograd.grad(output, [*inputs, *weights], direction)]


def dense_attention(query, key, value, visible, sinks=None, cap=None):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * 0.3
    weights = (cap * (scores / cap).tanh() if cap else scores).exp() * visible
    sunk = 0 if sinks is None else sinks.exp()[:, None, None]
    return (weights / (weights.sum(-1, keepdim=True) + sunk) @ value).transpose(1, 2)


def uneven_pack(window):
    """And who sees whom in it."""
    replies = [Rollout.given([0] * length) for length in (1, 2, 68, 18)]
    prompts = [Prompt("", [0] * 9 + tail) for tail in ([1] * 75, [], [2] * 3)]
    pack = Pack([(prompts[0], replies), (prompts[1], replies[3:]), (prompts[2], [])], tiny.CPU)
    visible = torch.zeros(len(pack), len(pack), dtype=torch.bool)
    for _, path in pack.sequences():
        for depth, position in enumerate(path):
            visible[position, path[: depth + 1][-(window or len(pack)) :]] = True
    return pack, visible


@pytest.mark.parametrize(("window", "sunk", "cap"), [(None, True, None), (None, False, 2.0), (7, True, 50.0)])
@pytest.mark.parametrize("width", [12, 32], ids=["twin", "compiled"])
def test_sinks_and_capped_scores_in_both_directions(dtype, width, window, sunk, cap):
    pack, visible = uneven_pack(window)
    inputs = [torch.randn(1, count, len(pack), width).to(dtype) for count in (6, 2, 2)]
    inputs += [3 * torch.randn(6).to(dtype)] * sunk

    ours = with_gradients(lambda q, k, v, *sinks: PackAttention(pack)(q, k, v, 0.3, window, *sinks, cap=cap), inputs)
    exact = with_gradients(
        lambda q, k, v, *sinks: dense_attention(q, k, v, visible, *sinks, cap=cap), [t.double() for t in inputs]
    )

    assert bool(compiled._library(*inputs[:3])) == (width == 32)
    assert_near(ours, exact, dtype)


@pytest.mark.parametrize("window", [None, 1, 70])
@pytest.mark.parametrize(("heads", "key_heads", "width"), HEADS)
def test_a_pack_attends_to_its_ancestors_in_both_directions(dtype, heads, key_heads, width, window):
    pack, visible = uneven_pack(window)
    inputs = [torch.randn(1, count, len(pack), width).to(dtype) for count in (heads, key_heads, key_heads)]

    ours = with_gradients(lambda *tensors: PackAttention(pack)(*tensors, 0.3, window), inputs)
    exact = with_gradients(lambda *tensors: dense_attention(*tensors, visible), [t.double() for t in inputs])

    assert compiled._library(*inputs)
    # A query that sees one key has no gradient, nor has that key, so there is no scale to compare at.
    kept = slice(0, 4, 3 if window == 1 else 1)
    assert_near(ours[kept], exact[kept], dtype)


@pytest.mark.parametrize("rows", [1, 701])
@pytest.mark.parametrize("kind", ["norm", "centred norm", "mlp"])
def test_fused_layers_equal_the_stock_ones(dtype, kind, rows):
    config = LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=2)
    module = {"norm": Qwen2RMSNorm(32, 0.1), "centred norm": Qwen3_5RMSNorm(32, 0.1), "mlp": Qwen2MLP(config)}[kind]
    for weight in module.to(dtype).parameters():
        weight.detach().normal_()
    states = (4 * torch.randn(1, 32, rows)).mT.to(dtype)

    use_kernels(module, True)
    assert "forward" in vars(module)
    ours = with_gradients(module, [states], list(module.parameters()))
    del module.forward

    assert_near(ours, with_gradients(module.double(), [states.double()], list(module.parameters())), dtype)


def test_the_rotary_kernel_equals_the_stock_function(dtype, monkeypatch):
    config = LlamaConfig(hidden_size=128, num_attention_heads=4, num_key_value_heads=2, attn_implementation="sdpa")
    module, calls, run = LlamaAttention(config, 0).to(dtype), [], Library.run
    monkeypatch.setattr(Library, "run", lambda self, name, *rest: (calls.append(name), run(self, name, *rest)))
    # The halves of true angles are equal, which would hide a mix-up between them.
    states, angles = torch.randn(1, 300, 128).to(dtype), torch.randn(2, 1, 300, 32).to(dtype)

    def attend(states):
        return module(states, tuple(angles.to(states)), None)[0]

    use_kernels(module, True)
    ours = with_gradients(attend, [states], list(module.parameters()))
    use_kernels(module, False)
    module.double()

    assert_near(ours, with_gradients(attend, [states.double()], list(module.parameters())), dtype)
    assert calls.count("rotate") == 4


@pytest.mark.parametrize("masked", [False, True])
def test_a_tower_attends_within_each_picture(dtype, masked):
    config = SmolVLMVisionConfig(hidden_size=32, num_attention_heads=2, attn_implementation="sdpa")
    module, states = SmolVLMVisionAttention(config).to(dtype), 3 * torch.randn(3, 71, 32).to(dtype)
    mask = (torch.arange(71) < 50).expand(3, 1, 71, 71) if masked else None
    weights = [module.q_proj.weight, module.k_proj.weight, module.v_proj.weight]

    use_tower_attention(config, True)
    assert config._attn_implementation != "sdpa"
    ours = with_gradients(lambda states: module(states, mask)[0], [states], weights)
    use_tower_attention(config, False)
    assert config._attn_implementation == "sdpa"
    module.double()

    assert_near(ours, with_gradients(lambda states: module(states, mask)[0], [states.double()], weights), dtype)


@pytest.mark.parametrize("size", [5, 1030, 49152])
def test_a_draw_inverts_the_cumulative_distribution(dtype, size):
    uniforms = torch.tensor([0, 1 - 2**-53, *torch.rand(62).tolist()], dtype=torch.float64)
    logits, unstoppable = (3 * torch.randn(64, size)).to(dtype), torch.arange(64) < 32
    distribution, settings = Distribution(0.7, (0,), (size - 1,)), tiny.settings(temperature=0.7)
    exact = distribution.log_softmax(logits.double(), unstoppable)

    draws = draw_from_logits(logits, distribution, unstoppable, uniforms, settings)

    chosen, through = exact[range(64), draws.tokens], exact.exp().cumsum(-1)[range(64), draws.tokens]
    assert (chosen > -100).all()
    assert ((through - chosen.exp() - 1e-6 <= uniforms) & (uniforms <= through + 1e-6)).all()
    torch.testing.assert_close(torch.tensor(draws.logprobs).double(), chosen, atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("shape", [(3,), (32, 16), (1024, 48)])
def test_narrow_terms_add_up_in_float32(dtype, shape):
    totals, terms = torch.randn(shape), torch.randn(shape).to(dtype)
    expected = totals + terms
    assert table.accumulate(terms, totals) is totals
    assert torch.equal(totals, expected)


@pytest.mark.parametrize("size", [5, 259, 49152])
def test_the_softmax_and_its_gradient_with_masks_and_temperature(dtype, size):
    logits, distribution = (6 * torch.randn(3, size)).to(dtype), Distribution(0.7, (0,), (1,))
    targets = Targets(None, torch.tensor([2, size - 1, 3]), torch.tensor([True, False, False]), [None, None, [3, 4]])
    by_scores = torch.randn(2, 3)
    wide = logits.double().requires_grad_()
    everything = distribution.log_softmax(wide.clone(), targets.unstoppable, targets.candidates)
    exact = torch.stack([everything[range(3), targets.tokens], -(everything.exp() * everything).sum(-1)])

    softmax = table.softmax.kernels["cpu"][0](logits, 0.7)
    distribution.mask(logits, targets.unstoppable, targets.candidates)
    scores = softmax.score(logits, targets.tokens)

    torch.testing.assert_close(torch.stack(scores).double(), exact, atol=1e-5, rtol=1e-6)
    assert_near([softmax.gradient(*by_scores)], torch.autograd.grad(exact, wide, by_scores.double()), dtype)


def test_nan_is_not_lost(dtype):
    logits, states = torch.zeros(2, 40, dtype=dtype), torch.ones(1, 1, 2, 16, dtype=dtype)
    logits[0, 11] = states[0, 0, 1, 3] = torch.nan
    targets = Targets(None, torch.tensor([0, 0]), torch.tensor([False, False]), [None, None])
    attention = PackAttention(Pack([(Prompt("", [0, 0]), [])], tiny.CPU))

    logprobs, _ = table.softmax(logits, 1.0).score(logits, targets.tokens)
    output = attention(torch.ones_like(states), states, torch.ones_like(states), 1.0, None)
    draws = draw_from_logits(logits, Distribution(), targets.unstoppable, torch.rand(2).double(), tiny.settings())

    assert torch.tensor(draws.logprobs).isnan().tolist() == [True, False]
    assert logprobs.isnan().tolist() == output.isnan().all(-1).flatten().tolist()[::-1] == [True, False]


@pytest.mark.parametrize("biased", [False, True])
def test_a_packed_layer_equals_a_linear_one_for_any_number_of_rows(dtype, biased, monkeypatch):
    monkeypatch.setattr(products, "_SMALLEST", 1)
    weight, bias = torch.randn(96, 38).to(dtype), torch.randn(96).to(dtype) if biased else None
    paired = library_for(weight).pair == 2
    assert bool(products.prepack(weight, bias)) == (dtype == torch.float32 or paired)
    assert bool(products.prepack(weight[:, 1:], bias)) == (dtype == torch.float32)
    for rows in [*range(20), 192, 193, 433] if products.prepack(weight, bias) else []:
        inputs = torch.randn(1, 38, rows).mT.to(dtype)
        exact = linear(inputs.double(), weight.double(), bias.double() if biased else None)
        outputs = products.prepack(weight, bias)(inputs)
        torch.testing.assert_close(outputs.double(), exact, atol=1e-5, rtol=2**-8 if paired else 0)


@pytest.mark.parametrize("rows", [64, 65, 1001])
@pytest.mark.parametrize("trained", [False, True])
def test_a_linear_layer_and_its_gradients(dtype, rows, trained):
    module = torch.nn.Linear(96, 416, dtype=dtype).requires_grad_(trained)
    states, weights = torch.randn(1, 96, rows).mT.to(dtype), list(module.parameters()) if trained else []

    use_kernels(module, True)
    ours = with_gradients(module, [states], weights)
    use_kernels(module, False)

    served = library_for(states).amd if dtype == torch.float32 else library_for(states).pair == 2
    assert (ours[0].grad_fn.name() == "_LinearBackward") == served
    assert_near(ours, with_gradients(module.double(), [states.double()], weights), dtype)
