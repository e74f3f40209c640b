import pytest
import torch
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from covey.model import head
from covey.model.distribution import Distribution
from covey.model.pack import Targets
from tests.model.test_parity import Weighted

WORDS, WIDTH = 300, 4


def make_inputs(tokens):
    torch.manual_seed(0)
    shapes = [(tokens, WIDTH), (WORDS, WIDTH), (WORDS,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    chosen = torch.randint(5, WORDS, (tokens,))
    candidates = [[int(token), 1, 2] if n % 3 == 0 else None for n, token in enumerate(chosen)]
    return inputs, Targets(torch.arange(tokens), chosen, torch.arange(tokens) < 4, candidates)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 8 * WORDS)


@pytest.mark.parametrize("entropy_coef", [0.0, 0.3])
def test_the_fused_head_equals_autograd_on_dense_logits(entropy_coef):
    (inputs, targets), loss = make_inputs(29), Weighted(entropy_coef)
    distribution = Distribution(0.6, stop_ids=(0, 1), banned_ids=(4,))

    fused = head.score_hidden(*inputs, targets, distribution, loss)
    dense = head.score_logits(linear(*inputs), targets, distribution, loss)

    torch.testing.assert_close(vars(fused), vars(dense))
    torch.testing.assert_close(*(torch.autograd.grad(3 * scores.loss, inputs) for scores in (fused, dense)))


def test_no_tensor_grows_with_both_length_and_vocabulary():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    inputs, targets = make_inputs(400)
    with Watch():
        head.score_hidden(*inputs, targets, Distribution(), Weighted(0.1)).loss.backward()

    assert max(sizes) == 8 * WORDS
