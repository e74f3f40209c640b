import pytest
import torch

from covey.cpu import library as compiled

VARIANTS = [(dtype, lanes, 1) for dtype in (torch.float32, torch.bfloat16) for lanes in (8, 16)]
VARIANTS.append((torch.bfloat16, 16, 2))


@pytest.fixture(params=VARIANTS, ids=str)
def dtype(request, monkeypatch):
    """A type whose kernels are in use. A CPU that lacks 16 lanes, or products of pairs, emulates them."""
    dtype, lanes, pair = request.param
    if compiled.load_library(dtype) is None:
        pytest.skip("needs an x86 CPU with AVX2 and a C compiler with OpenMP")
    library = compiled.build([*compiled._VARIANTS[dtype], f"-DLANES={lanes}", f"-DPAIR={pair}"])
    monkeypatch.setattr(compiled, "load_library", {dtype: library}.get)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield dtype
    torch.set_num_threads(threads)
