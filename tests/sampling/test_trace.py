"""The step that a CUDA graph records, traced on fake CUDA tensors of Qwen2.5-1.5B's shape."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen2Config

pytest.importorskip("triton")

from covey.kernels.paging import Pages
from covey.model import distribution
from covey.model.network import Network
from covey.sampling import graphs
from covey.sampling.cache import PagedCache
from covey.sampling.draw import Rule
from tests.kernels.without_a_card import launches

CUDA = torch.device("cuda", 0)
SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}


class Operations(TorchDispatchMode):
    """Lists the operations that compute. One that touches the host could not be in a graph."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation.namespace == "aten" and operation is not torch.ops.aten.promote_types.default:
            assert all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)), operation
            assert all(t.is_cuda for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)), operation
            if not (operation.is_view or "empty" in operation.name() or "_unsafe_view" in operation.name()):
                self.names.append(operation.name())
        return result


def trace(layers, rule):
    with torch.device("meta"):
        config = Qwen2Config(**SHAPE, num_hidden_layers=layers, vocab_size=151_936)
        network = Network(AutoModelForCausalLM.from_config(config))
    network.use_fast_path(True)
    with FakeTensorMode(), torch.no_grad(), launches() as launched:
        for module in network.modules():
            for held, dtype in ((module._parameters, torch.bfloat16), (module._buffers, torch.float32)):
                held.update(
                    {n: torch.empty(t.shape, dtype=dtype, device=CUDA) for n, t in held.items() if t is not None}
                )
        recordings = graphs._Recordings(None, PagedCache(CUDA), torch.zeros(9999, dtype=torch.int64, device=CUDA), None)
        recorder = graphs.Graphs(network, recordings, graphs.HABITS["cuda"], 256)
        drawing = distribution.Distribution(0.7, (1, 2), (3,)), rule
        recorder.step(256, drawing)
        launched.clear()
        with Operations() as operations:
            recorder.step(256, drawing)
    return operations.names + [launch.kernel.__name__ for launch in launched]


@pytest.fixture(autouse=True)
def without_addresses(monkeypatch):
    monkeypatch.setattr(Pages, "locate", lambda pages: pages)
    yield
    distribution._index.cache_clear()


def test_a_step_with_its_head_and_draw_has_at_most_450_launches():
    names = trace(28, Rule(0.7, 1.0, 0, False))
    print(len(names), "launches")

    assert (names.count("_attend"), names.count("_draw_rows")) == (28, 1)
    assert len(names) <= 450


@pytest.mark.parametrize(
    ("rule", "by"), [((0, 1.0, 0), "aten::max.dim"), ((0.7, 0.9, 0), "_truncate_rows"), ((0.7, 0.9, 20), "aten::topk")]
)
def test_greedy_and_truncated_draws_stay_on_the_device(rule, by):
    names = set(trace(1, Rule(*rule, replay_truncation=False)))
    assert names & {"aten::max.dim", "_truncate_rows", "aten::topk", "aten::sort"} == {by}
