"""The Triton kernels of training: run by the interpreter beside their twins, and compiled for three cards."""

import sys

import pytest
import torch

pytest.importorskip("triton")

from covey.kernels import attention, cuda, table, twins
from covey.kernels.cuda import layers, softmax, tree, trust
from covey.kernels.layouts import Span, Tree
from covey.model.distribution import Distribution
from covey.model.pack import Pack
from tests import tiny
from tests.kernels.without_a_card import ARCHITECTURES, interpreted, launches, spills
from tests.model.test_parity import Weighted, given_families, gradients

SPANS = [Span(0, 9, 200), Span(9, 64, 136), Span(64, 65, 65), Span(65, 136, 136), Span(136, 200, 200)]
SPANS.append(Span(200, 203, 203))


@pytest.fixture(params=[torch.float32, torch.float16], ids=["float32", "float16"])
def like(request):
    with interpreted():
        yield torch.empty(0, dtype=request.param)


def assert_alike(ours, theirs, like):
    for own, twin in zip(ours, theirs, strict=True):
        bound = float(twin.detach().abs().max()) * (1e-5 if like.dtype == torch.float32 else 4e-3)
        torch.testing.assert_close(own.double(), twin.double(), atol=bound, rtol=0)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 8), (1, 37, 3, 48), (7, 1536)])
def test_norm(like, shape, centred, monkeypatch):
    monkeypatch.setattr(layers, "_PARTS", 3)
    assert_alike(*trust.side_by_side(layers.norm, twins.norm, trust.noise(like, shape, shape[-1:]), 0.1, centred), like)


def test_norm_of_heads_within_a_wider_product(like):
    product, weight = trust.noise(like, (1, 37, 5 * 48), (48,))
    heads = product[..., 48:192].view(1, 37, 3, 48)
    with torch.no_grad():
        for states in (heads, heads.transpose(1, 2)):
            assert_alike([layers.norm(states, weight, 0.1)], [twins.norm(states, weight, 0.1)], like)


@pytest.mark.parametrize("width", [5, 1030])
def test_gate_on_the_halves_of_one_product(like, width):
    halves = trust.noise(like, (1, 3, 2 * width))[0].mul(4).chunk(2, -1)
    assert_alike(*trust.side_by_side(layers.gate, twins.gate, halves), like)


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(12, 2, 128), (3, 3, 24)])
def test_rotation(like, heads, key_heads, width):
    query, key, *angles = trust.noise(like, (1, 5, heads, width), (1, key_heads, 5, width), *[(1, 5, width)] * 2)
    assert_alike(*trust.side_by_side(layers.rotate, twins.rotate, [query.transpose(1, 2), key], *angles), like)


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("size", [5, 4096, 9000])
def test_softmax_with_masks_and_temperature(like, size, with_entropy):
    logits, by_scores = trust.noise(like, (3, size), (2, 3))
    logits, tokens, by_scores = 6 * logits, torch.tensor([2, size - 1, size - 2]), by_scores.float()
    logits[0, 0] = logits[2, : size - 3] = -1e30 if like.dtype == torch.float32 else -6e4

    def run(function, logits):
        chunk = function(logits, 0.7)
        return [*chunk.score(logits, tokens), chunk.gradient(by_scores[0], by_scores[1] if with_entropy else None)]

    assert_alike(run(softmax.softmax, logits.clone()), run(twins.softmax, logits.float().clone()), like)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_softmax_keeps_nan(like):
    logits = like.new_zeros(2, 40)
    logits[0, 11] = torch.nan
    assert softmax.softmax(logits, 1.0).score(logits, torch.tensor([0, 0]))[0].isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "window", "sunk", "cap"),
    [(4, 2, 16, None, True, None), (2, 1, 24, 7, True, 1.5), (1, 1, 144, 70, False, 2.0)],
)
def test_attention_over_a_pack(like, heads, key_heads, width, window, sunk, cap):
    def run(function):
        return lambda q, k, v, sinks=None: function(q, k, v, Tree(SPANS, tiny.CPU), 0.3, window, sinks, cap)

    inputs = trust.noise(like, *[(1, count, 203, width) for count in (heads, key_heads, key_heads)], *[(heads,)] * sunk)
    assert_alike(*trust.side_by_side(run(tree.attend_tree), run(attention.attend_tree), inputs), like)


def test_attention_visits_no_block_of_another_response_or_beyond_the_window():
    pack = Tree([Span(0, 64, 448), Span(64, 256, 256), Span(256, 448, 448)], tiny.CPU)

    def visited_by_last(window):
        bounds, blocks = tree._blocks(pack, 64, window)[1]
        return blocks[bounds[-2] :].tolist()

    assert (visited_by_last(1000), visited_by_last(65)) == ([0, 4, 5, 6], [5, 6])


def test_a_model_passes_the_first_use_trials_and_has_the_portable_gradients(monkeypatch, portable):
    def run():
        policy = tiny.make_policy("qwen3", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
        policy.network.checkpoint_above = 0
        policy(Pack(given_families(), tiny.CPU), Distribution(), Weighted()).loss.backward()
        return gradients(policy)

    expected = run()
    for operation in (table.norm, table.gate, table.rotate, table.softmax, table.attend_tree):
        monkeypatch.setitem(operation.kernels, "cpu", operation.kernels["cuda"])
        monkeypatch.setattr(operation, "twin", None)
    with interpreted(trials=True):
        torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)


def test_without_triton_the_twin_runs_and_the_fallback_is_recorded(monkeypatch):
    monkeypatch.setattr(trust, "fallbacks", {})
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, layers.__name__)
    operation = table.Operation(twins.gate, cpu=[cuda.kernel("layers", "gate")])

    assert operation(torch.zeros(2), torch.ones(2)).tolist() == [0, 0]
    assert "triton" in trust.fallbacks["CUDA's gate"]


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)


def score_and_differentiate():
    logits = meta(800, 151936).detach()
    chunk = softmax.softmax(logits, 0.7)
    chunk.gradient(*chunk.score(logits, torch.empty(800, dtype=torch.int64, device="meta")))


def attend(heads, key_heads, width, sinks, cap):
    inputs = (meta(1, count, 203, width) for count in (heads, key_heads, key_heads))
    return tree.attend_tree(*inputs, Tree(SPANS, torch.device("meta")), 0.1, 128, sinks, cap)


REAL_SIZES = {
    "Qwen3-32B's norm": lambda: layers.norm(meta(1, 999, 5120), meta(5120), 1e-6),
    "Qwen3's norm of a head": lambda: layers.norm(meta(1, 999, 32, 128), meta(128), 1e-6),
    "Qwen2.5-1.5B's gate": lambda: layers.gate(meta(1, 999, 8960), meta(1, 999, 8960)),
    "Qwen2.5-1.5B's rotation": lambda: layers.rotate(
        meta(1, 12, 999, 128), meta(1, 2, 999, 128), *meta(2, 1, 999, 128).detach()
    )[0],
    "Qwen's softmax": score_and_differentiate,
    "gpt-oss's attention": lambda: attend(64, 8, 64, meta(64), None),
    "Gemma 2 9B's attention": lambda: attend(16, 8, 256, None, 50.0),
}


@pytest.mark.parametrize("case", REAL_SIZES)
def test_kernels_compile_in_bfloat16_without_spills(case):
    with launches() as recorded:
        if (output := REAL_SIZES[case]()) is not None:
            output.backward(torch.empty_like(output))

    assert len(recorded) >= 2
    spilt = {(launch.kernel.__name__, card): spills(launch, card) for launch in recorded for card in ARCHITECTURES}
    assert not any(spilt.values()), spilt
