"""Decoding attention over pages, as twin, in C and in Triton, beside dense attention in float64."""

from typing import NamedTuple

import pytest
import torch

from covey.kernels import table, twins
from covey.kernels.cpu import decoding as in_c
from covey.kernels.paging import RUN, Fed, Pages, Step, lay_out

CPU = torch.device("cpu")
SINGLE = [Fed(1, slot, length, 1, 130) for slot, length in enumerate((0, 63, 64, 1100, 15), 4)] + [Fed(1, 9, 5, 2, 3)]
LONGER = [Fed(1, 4, 70, 1, 600), Fed(2, 5, 63, 1, 600), Fed(37, 6, 0, 2, 64), Fed(1, 7, 1, 2, 64), Fed(3, 8, 510, 3, 1)]


class Case(NamedTuple):
    heads: int
    key_heads: int
    width: int
    window: int | None = None
    sunk: bool = False
    cap: float | None = None
    page: int = 64
    value_width: int | None = None


CASES = [
    Case(9, 3, 64),
    Case(2, 2, 16, window=1, page=16),
    Case(6, 1, 128, window=70, sunk=True),
    Case(22, 1, 48, cap=1.5, page=32),
    Case(2, 1, 256, window=600, sunk=True, cap=4.0),
    Case(2, 1, 512),
]
UNEQUAL_WIDTHS = Case(2, 2, 48, value_width=32)
every_step = pytest.mark.parametrize("rows", [SINGLE, LONGER], ids=["single", "longer"])


def check(function, case, rows, dtype, tolerance, idle=0):
    """Pages are shuffled, and every cell that holds no key is NaN."""
    generator, widths = torch.Generator().manual_seed(0), (case.width, case.value_width or case.width)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    lengths = {row.slot: row.length for row in rows} | {row.prompt_slot: row.prompt_length for row in rows}
    counts = {slot: (length + 40) // case.page + 1 for slot, length in lengths.items()}
    order = torch.randperm(sum(counts.values()), generator=generator) + 1
    lists = torch.zeros(10, max(counts.values()), dtype=torch.int32)
    stores = [torch.full((len(order) + 1, case.key_heads, case.page, w), torch.nan, dtype=dtype) for w in widths]
    for (slot, count), own in zip(counts.items(), order.split(list(counts.values())), strict=True):
        lists[slot, :count] = own
        at = torch.arange(lengths[slot])
        for store in stores:
            store[own[at // case.page], :, at % case.page] = noise(len(at), case.key_heads, store.shape[3])

    def held(slot, length):
        return [store[lists[slot]].transpose(0, 1).flatten(1, 2)[:, :length] for store in stores]

    total, sinks = sum(row.positions for row in rows), 3 * noise(case.heads) if case.sunk else None
    shapes = (case.heads, widths[0]), (case.key_heads, widths[0]), (case.key_heads, widths[1])
    query, *new = (noise(1, total + idle, *shape).transpose(1, 2) for shape in shapes)
    scale, exact, contexts = 2 * case.width**-0.5, [], []
    for row, at in zip(rows, torch.arange(total).split([row.positions for row in rows]), strict=True):
        parts = zip(held(row.prompt_slot, row.prompt_length), held(row.slot, row.length), new, strict=True)
        contexts.append([torch.cat([shared, own, fresh[0, :, at]], 1) for shared, own, fresh in parts])
        keys, values = (seen.double().repeat_interleave(case.heads // case.key_heads, 0) for seen in contexts[-1])
        scores = query[0, :, at].double() @ keys.mT * scale
        scores = case.cap * torch.tanh(scores / case.cap) if case.cap else scores
        back = torch.arange(keys.shape[1])[-len(at) :, None] - torch.arange(keys.shape[1])
        weights = scores.exp() * ((back >= 0) & (back < (case.window or 9999)))
        sums = weights.sum(-1, keepdim=True) + (sinks.double().exp()[:, None, None] if case.sunk else 0)
        exact.append((weights / sums @ values).transpose(0, 1))
    step = Step.of(rows, CPU)
    if idle:
        step = Step(*(torch.nn.functional.pad(part, (0, 0, 0, idle)) for part in (step.places, step.runs)))
    pages = Pages(*stores, lists, torch.empty(4, dtype=torch.int64)).locate()

    output = function(query, *new, step, pages, scale, case.window, sinks, case.cap)

    torch.testing.assert_close(output[0, :total].double(), torch.cat(exact), atol=tolerance, rtol=0)
    assert output.isfinite().all()
    for row, context in zip(rows, contexts, strict=True):
        for stored, wanted in zip(held(row.slot, row.length + row.positions), context, strict=True):
            assert torch.equal(stored, wanted[:, row.prompt_length :])


@every_step
@pytest.mark.parametrize("case", [*CASES, UNEQUAL_WIDTHS], ids=str)
def test_the_twin(case, rows, monkeypatch):
    monkeypatch.setattr("covey.kernels.decoding._MOST_POSITIONS", 20)
    check(table.decode.twin, case, rows, torch.float32, 2e-5)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_c(dtype, case):
    tolerance = 2e-5 if dtype == torch.float32 else 3e-2
    check(in_c.decode, case, SINGLE, dtype, tolerance, idle=2)
    check(in_c.decode, case, LONGER, dtype, tolerance)


def test_a_groups_rows_meet_their_prompt_together():
    rows = [Fed(1, 3 + n, n, 1, 50) for n in range(RUN + 1)] + [Fed(2, 30, 7, 2, 9)]
    places, runs = (torch.tensor(numbers) for numbers in lay_out(rows))

    assert places[-6:].tolist() == [30, 7, 16, 30, 8, 17]
    assert runs.view(-1, 6)[:3].tolist() == [[0, RUN, 1, 0, 50, 0], [RUN, 1, 1, 0, 50, 0], [RUN + 1, 2, 2, 0, 9, 0]]
    assert runs[-6:].tolist() == [RUN + 1, 2, 30, 9, 9, 1]


@pytest.fixture
def card():
    pytest.importorskip("triton")
    from tests.kernels import without_a_card

    return without_a_card


@pytest.mark.parametrize(("narrow", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 4e-3)], ids=str)
@pytest.mark.parametrize(
    ("case", "rows"),
    [
        (Case(6, 1, 64), SINGLE),
        (Case(4, 2, 24, window=70, sunk=True, cap=1.5, value_width=16), LONGER[:3]),
        (Case(1, 1, 144, window=1, page=16), SINGLE[:3]),
    ],
    ids=["ragged", "longer", "wide"],
)
def test_in_triton(card, monkeypatch, case, rows, narrow, tolerance):
    from covey.kernels.cuda import decoding

    monkeypatch.setattr(decoding, "_MOST_SPLITS", 2)
    with card.interpreted():
        check(decoding.decode, case, rows, narrow, tolerance, idle=rows is SINGLE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("narrow", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("size", [5, 9000])
def test_the_draw_in_triton(card, narrow, size):
    from covey.kernels.cuda import draw

    logits = 3 * torch.randn(8, size, generator=torch.Generator().manual_seed(0)).to(narrow)
    logits[:, 0] = logits[:, -1] = logits[2, : size // 2] = -1e30 if narrow == torch.float32 else -6e4
    logits[7, 3] = torch.nan
    uniforms = torch.tensor([0, 0.999, 0, 0.2, 0.5, 0.7, 1 - 2**-53, 0.5], dtype=torch.float64)
    with card.interpreted(trials=narrow == torch.float32):
        tokens, logprobs = draw.draw(logits, uniforms, 0.7)

    exact = (logits.double() / 0.7).log_softmax(-1)[range(8), tokens]
    assert tokens[:6].tolist() == twins.draw(logits.float().clone(), uniforms, 0.7)[0][:6].tolist()
    assert (exact[:7] > -100).all()
    torch.testing.assert_close(logprobs.double(), exact, atol=1e-5, rtol=1e-6, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("size", "top_p"), [(5, 0.5), (9000, 1e-6), (9000, 0.55), (9000, 0.95)])
def test_top_p_keeps_what_a_stable_sort_keeps(card, size, top_p):
    from covey.kernels.cuda import nucleus

    spread = torch.tensor([0, 0.1, 1, 3, 3, 10, 3])[:, None]
    logits = (spread * torch.randn(7, size, generator=torch.Generator().manual_seed(0))).bfloat16().float() - 4
    logits[:, 0], logits[4, : size // 2], logits[6, 3] = -1e30, -1e30, torch.nan
    logits[0, 1] = 0
    masses, order = (logits[:6].double() / 0.7).softmax(-1).sort(descending=True, stable=True)
    kept = masses.cumsum(-1) - masses < top_p

    with card.interpreted(trials=size == 5):
        for truncate in (twins.truncate, nucleus.truncate):
            share = truncate(left := logits.clone(), 0.7, top_p)

            assert torch.equal(left[:6], logits[:6].masked_fill(~kept.scatter(1, order, kept), -1e30))
            torch.testing.assert_close(share[:6].double(), (masses * kept).sum(-1).log(), atol=1e-5, rtol=0)
            assert share[6].isnan()


def test_tritons_attention_passes_its_first_use_trial(card, monkeypatch):
    from covey.kernels.cuda import decoding

    monkeypatch.setattr(decoding, "_MOST_SPLITS", 1)
    with card.interpreted(trials=True):
        check(decoding.decode, Case(1, 1, 16, sunk=True), SINGLE[:1], torch.float16, 4e-3)


REAL_SIZES = {
    "Qwen2.5-1.5B": Case(12, 2, 128),
    "gpt-oss": Case(64, 8, 64, window=128, sunk=True),
    "Gemma 2 9B": Case(16, 8, 256, cap=50.0),
    "Gemma 4": Case(8, 1, 512),
}


@pytest.mark.parametrize("name", [*REAL_SIZES, "draw"])
def test_triton_compiles_in_bfloat16_without_spills(card, name):
    from covey.kernels.cuda import decoding, draw, nucleus

    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    with card.launches() as recorded:
        if case := REAL_SIZES.get(name):
            inputs = [meta(1, 64, heads, case.width).transpose(1, 2) for heads in (case.heads, *[case.key_heads] * 2)]
            places, runs, addresses = (meta(size, dtype=torch.int64) for size in (64 * 3, 64 * 12, 4))
            pages = Pages(*meta(2, 9, case.key_heads, 64, case.width), None, addresses)
            sinks = meta(case.heads) if case.sunk else None
            decoding.decode(*inputs, Step(places, runs), pages, 0.1, case.window, sinks, case.cap)
        else:
            draw.draw(meta(64, 151936), meta(64, dtype=torch.float64), 0.7)
            nucleus.truncate(meta(64, 151936), 0.7, 0.95)

    assert recorded
    spilt = {(r.kernel.__name__, a): card.spills(r, a) for r in recorded for a in card.ARCHITECTURES}
    assert not any(spilt.values()), spilt
