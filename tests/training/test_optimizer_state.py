"""AdamW with its moments stored narrow or elsewhere."""

import pytest
import torch

from covey.config.parallel import ParallelConfig
from covey.config.train import TrainConfig
from covey.training.optimizer import Optimizer, round_stochastically
from covey.training.weights import Weights


def make(**layout):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 64)
    return layer, Optimizer(Weights(layer, torch.float32, ParallelConfig(**layout)), TrainConfig(max_grad_norm=None))


def descend(layer, step, scales):
    for scale in scales:
        for weight in layer.parameters():
            weight.grad = scale * torch.linspace(1, 2, weight.numel()).view_as(weight)
        step()


@pytest.mark.parametrize("layout", [{}, {"offload": ["optimizer"]}])
def test_float32_state_gives_exactly_pytorchs_adamw(layout):
    (layer, optimizer), (twin, _) = make(**layout), make()

    descend(layer, lambda: optimizer.step(1e-3), [1, -2, 3])
    descend(twin, torch.optim.AdamW(twin.parameters(), 1e-3, weight_decay=0, fused=True).step, [1, -2, 3])

    assert torch.equal(layer.weight, twin.weight)


def test_a_bfloat16_second_moment_still_decays():
    """To nearest, a fall of 0.1% would round back to where it began."""
    layer, optimizer = make(optimizer_dtype="bfloat16")

    descend(layer, lambda: optimizer.step(1e-3), [1] + [0] * 200)

    moment = optimizer.tensors()["weight/exp_avg_sq"]
    first = 1e-3 * torch.linspace(1, 2, 64 * 64).square().view(64, 64)
    assert moment.dtype == torch.bfloat16
    assert float((moment / first).mean()) == pytest.approx(0.999**200, rel=5e-3)


def test_stochastic_rounding_picks_a_neighbour_in_proportion():
    values = torch.full((20_000,), -(1 + 2**-9))  # A quarter of the way to the next bfloat16.

    rounded = round_stochastically(values, torch.Generator().manual_seed(0)).float()

    assert set(rounded.tolist()) == {-1, -(1 + 2**-7)}
    assert float((rounded != -1).float().mean()) == pytest.approx(0.25, abs=0.01)
