import pytest
import torch

from covey.cpu import library as compiled

VARIANTS = [(torch.float32, 8), (torch.float32, 16), (torch.bfloat16, 8), (torch.bfloat16, 16)]


@pytest.fixture(params=VARIANTS, ids=str)
def dtype(request, monkeypatch):
    """A type whose kernels are in use. The compiler emulates AVX-512's 16 lanes on a CPU that lacks them."""
    dtype, lanes = request.param
    if compiled.load_library(dtype) is None:
        pytest.skip("needs an x86 CPU with AVX2 and a C compiler with OpenMP")
    library = compiled.build([*compiled._VARIANTS[dtype], f"-DLANES={lanes}"])
    monkeypatch.setattr(compiled, "load_library", {dtype: library}.get)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield dtype
    torch.set_num_threads(threads)
