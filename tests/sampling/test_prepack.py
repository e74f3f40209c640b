import pytest
import torch
from torch.nn.functional import linear

from covey.sampling import prepack, skinny
from tests import tiny


@pytest.mark.parametrize("biased", [False, True])
def test_the_kernel_equals_a_linear_layer_for_any_number_of_rows(biased):
    if (kernel := skinny.load_kernel()) is None:
        pytest.skip("needs an x86 CPU with AVX2 and a C compiler with OpenMP")
    torch.manual_seed(0)
    weight, bias = torch.randn(96, 37), torch.randn(96) if biased else None
    for rows in range(20):
        inputs = torch.randn(1, 37, rows).mT
        expected = linear(inputs, weight, bias)
        torch.testing.assert_close(kernel.multiply(kernel.pack(weight), bias, inputs), expected, atol=1e-5, rtol=1e-5)


def test_without_a_compiler_sampling_gives_the_same_rollouts(monkeypatch):
    def sample():
        groups = tiny.make_policy("qwen2").sample(tiny.make_prompts(), tiny.settings())
        return [rollout.tokens for group in groups for rollout in group.rollouts]

    unpacked = sample()
    monkeypatch.setattr(prepack, "_SMALLEST", 1)
    assert sample() == unpacked
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(prepack, "load_kernel", skinny.load_kernel.__wrapped__)
    assert prepack.load_kernel() is None
    assert sample() == unpacked
