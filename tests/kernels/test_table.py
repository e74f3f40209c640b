"""Every kernel in the table beside its twin. A new operation needs a case here, and a new kernel needs nothing."""

import pytest
import torch

from covey.kernels import table
from covey.kernels.attention import to_bias
from covey.kernels.chains import States
from covey.kernels.layouts import Span, Tree
from covey.kernels.paging import Fed, Pages, Step

OPERATIONS = {name: value for name, value in vars(table).items() if isinstance(value, table.Operation)}
ENTRIES = [
    pytest.param(name, device, kernel, id=f"{name}-{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}")
    for name, operation in OPERATIONS.items()
    for device, kernels in operation.kernels.items()
    for kernel in kernels
]
FORKED = [Span(0, 2, 150), Span(2, 30, 120), Span(30, 119, 119), Span(119, 120, 120)]
FORKED += [Span(120, 120, 150), Span(120, 150, 150)]


class Cases:
    """For each operation, a method that calls `run` and lists what it must get right, or returns None if declined."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self._generator = torch.device(device), dtype, torch.Generator().manual_seed(0)

    def noise(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)

    def with_gradients(self, run, shapes, *others):
        inputs = [self.noise(*shape).requires_grad_() for shape in shapes]
        if (outputs := run(*inputs, *others)) is None:
            return None
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, [self.noise(*output.shape) for output in outputs])]

    def attend_tree(self, run):
        spans = [Span(0, 9, 150), Span(9, 30, 120), Span(30, 100, 100), Span(100, 120, 120), Span(120, 150, 150)]
        shapes = [(1, heads, 150, 32) for heads in (4, 2, 2)]
        return self.with_gradients(run, shapes, Tree(spans, self.device), 0.2, None)

    def attend_block(self, run):
        bias = to_bias(torch.arange(20) < torch.tensor([7, 20]).view(2, 1, 1, 1), self.dtype).to(self.device)
        return run(*(self.noise(2, 2, length, 32) for length in (3, 20, 20)), 0.2, bias)

    def attend_pictures(self, run):
        return self.with_gradients(run, [(3, 2, 70, 32)] * 3, 0.2)

    def decode(self, run):
        step = Step.of(
            [Fed(1, 0, 5, 4, 20), Fed(1, 3, 16, 4, 20), Fed(1, 2, 0, 5, 7), Fed(4, 1, 14, 5, 7)], self.device
        )
        table, addresses = torch.arange(12, dtype=torch.int32).view(6, 2), torch.empty(4, dtype=torch.int64)
        pages = Pages(*self.noise(2, 12, 2, 16, 32), table.to(self.device), addresses.to(self.device)).locate()
        output = run(*(self.noise(1, heads, 7, 32) for heads in (4, 2, 2)), step, pages, 0.2, 12)
        return None if output is None else [output, *pages[:2]]

    def convolve(self, run):
        return self.with_gradients(run, [(150, 48), (48, 4), (48,)], True, Tree(FORKED, self.device))

    def convolve_step(self, run):
        return self.with_states(run, [(4, 48), (0,)], self.noise(3, 48), self.noise(48, 4), self.noise(48), True)

    def scan(self, run):
        def gated(query, key, value, decay, strength):
            gates = -decay.float().sigmoid() / 4, strength.float().sigmoid()
            results = [run(query, key, value, *gates, delta, Tree(FORKED, self.device)) for delta in (False, True)]
            finals.extend(final for _, final in results)
            return tuple(output for output, _ in results)

        if self.device.type == "cuda":
            pytest.importorskip("fla")
            if self.dtype == torch.float32:  # Its kernels multiply in TF32.
                return None
        finals = []
        return self.with_gradients(gated, [(150, 2, 16), (150, 2, 16), (150, 4, 32), (150, 4), (150, 4)]) + finals

    def scan_step(self, run):
        inputs = *self.noise(2, 3, 2, 16), self.noise(3, 4, 32), *self.noise(2, 3, 4).float()
        return [x for delta in (False, True) for x in self.with_states(run, [(4, 16, 32), (4, 49)], *inputs, delta)]

    def with_states(self, run, shapes, *inputs):
        step = Step.of([Fed(1, 3, 0, 5, 6), Fed(1, 1, 9, 5, 6), Fed(1, 4, 2, 5, 6)], self.device)
        addresses = torch.empty(2, dtype=torch.int64, device=self.device)
        states = States(*(self.noise(6, *shape).float() for shape in shapes), addresses).locate()
        return [run(*inputs, step, states), *(store for store in states[:2] if store.numel())]

    def norm(self, run):
        return self.with_gradients(run, [(1, 9, 64), (64,)], 0.1)

    def gate(self, run):
        return self.with_gradients(run, [(1, 9, 64)] * 2)

    def rotate(self, run):
        return self.with_gradients(run, [(1, 4, 9, 64), (1, 2, 9, 64)], *self.noise(2, 1, 9, 64))

    def linear(self, run):
        return self.with_gradients(run, [(1, 70, 64), (96, 64), (96,)])

    def prepack(self, run):
        product = run(self.noise(256, 256), self.noise(256))
        return product and [product(self.noise(1, 5, 256))]

    def project(self, run):
        results = [run(self.noise(71, 64), self.noise(words, 64), self.noise(71, words)) for words in (1920, 2100)]
        return None if results[0] is None else results

    def project_backward(self, run):
        results = []
        for words, kind in [(1920, self.dtype), (2100, torch.float32)]:
            inputs = self.noise(71, words), self.noise(71, 64), self.noise(words, 64)
            total = self.noise(words, 64).to(kind)
            results += [run(*inputs, total), total, run(*inputs, None)]
        return None if results[0] is None else results

    def softmax(self, run):
        logits, tokens = self.noise(3, 300), torch.tensor([0, 299, 7], device=self.device)
        softmax = run(logits, 0.7)
        return softmax and [*softmax.score(logits, tokens), softmax.gradient(*self.noise(2, 3).float())]

    def truncate(self, run):
        logits = 3 * self.noise(8, 300)
        return [run(logits, 0.7, 0.9), logits > -1e29]

    def draw(self, run):
        return run(3 * self.noise(8, 300), torch.linspace(0.05, 0.95, 8, dtype=torch.float64, device=self.device), 0.7)

    def accumulate(self, run):
        totals = self.noise(4, 64).float()
        return None if run(self.noise(4, 64), totals) is None else [totals]


@pytest.mark.parametrize(("name", "device", "kernel"), ENTRIES)
def test_a_kernel_gives_its_twins_result(name, device, kernel, use_variant):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    served = 0
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]:
        if device == "cpu":
            use_variant(dtype, 16, 4 // dtype.itemsize)
        ours, twins = (getattr(Cases(device, dtype), name)(run) for run in (kernel, OPERATIONS[name].twin))
        if ours is not None:
            served += 1
            for own, twin in zip(ours, twins, strict=True):
                bound = tolerance * float(twin.detach().abs().max()) * twin.is_floating_point()
                torch.testing.assert_close(own.double(), twin.double(), atol=bound, rtol=0)
    assert served


def test_the_first_kernel_of_the_device_that_accepts_runs_and_otherwise_the_twin():
    kernels = [lambda x, n: "small" if n < 1 else None, lambda x, n: "middle" if n < 2 else None]
    operation = table.Operation(lambda x, n: "twin", cpu=kernels, meta=[lambda x, n: "meta"])

    assert [operation(torch.empty(1), n) for n in range(3)] == ["small", "middle", "twin"]
    assert operation(torch.empty(1, device="meta"), 0) == "meta"
