"""Compiles this folder's C files, and calls into them."""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp", "-shared", "-fPIC"]
_VARIANTS = {torch.float32: [], torch.bfloat16: ["-DNARROW"]}
_TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "n": ctypes.c_ssize_t, "f": ctypes.c_float}
_SIGNATURES = {
    "accumulate": "ppn",
    "attend": "ppppppppnp",
    "attend_backward": "pppppppppppnnnp",
    "convolve": "ppppnnnn",
    "convolve_backward": "ppppppnnnn",
    "convolve_step": "pppppnnnn",
    "decode": "pppppppppnnpnpnp",
    "draw": "ppppnnf",
    "gate": "pppn",
    "gate_backward": "pppppn",
    "multiply": "pnpppnnn",
    "norm": "pppnnff",
    "norm_backward": "pppppnnff",
    "pack": "ppnn",
    "pack_across": "ppnn",
    "rotate": "ppppnnnn",
    "scan": "pppppnnnnnpnppp",
    "scan_backward": "pppppnnnnnpnpppppppnn",
    "scan_step": "pppppnnnnnpnpp",
    "softmax": "pppnnf",
    "softmax_backward": "ppppnnf",
}
"""Pointers, sizes and floats. Every kernel then takes the number of threads."""

listener: ContextVar[Callable[..., None] | None] = ContextVar("listener", default=None)
"""While a step is recorded, it is handed each call of a kernel. See `tape.py`."""


class Library:
    """The kernels for one type of tensor. They check nothing: callers pass contiguous tensors of the right sizes."""

    def __init__(self, binary: Path) -> None:
        loaded = ctypes.CDLL(str(binary))
        self.lanes: int = loaded.lanes()
        """Float32 values in a vector. Most widths must be a multiple of it."""
        self.pair: int = loaded.pair()
        """Values that a lane multiplies at once: 2 where the kernels multiply in bfloat16, and otherwise 1."""
        self.amd = bool(loaded.amd())
        """PyTorch's float32 products are Intel's MKL, which is slower on AMD's CPUs than these kernels."""
        self._kernels = {name: loaded[name] for name in _SIGNATURES}
        for name, kernel in self._kernels.items():
            kernel.argtypes, kernel.restype = [*map(_TYPES.__getitem__, _SIGNATURES[name]), ctypes.c_int], None

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether its products are in this type itself. If it must widen first, PyTorch's may be faster."""
        return self.pair * dtype.itemsize == torch.float32.itemsize

    def run(self, name: str, *arguments: Any) -> None:
        if record := listener.get():
            return record(partial(self._bind, name), arguments)
        return self._kernels[name](*_addressed(arguments))  # type: ignore[no-any-return]

    def _bind(self, name: str, *arguments: Any) -> Callable[[], None]:
        """The call with its addresses looked up once. It keeps the tensors alive."""
        call = partial(self._kernels[name], *_addressed(arguments))
        vars(call)["arguments"] = arguments
        return call


_TENSORS = (Tensor, torch.nn.Parameter)


def _addressed(arguments: tuple[Any, ...]) -> list[Any]:
    return [*(item.data_ptr() if type(item) in _TENSORS else item for item in arguments), torch.get_num_threads()]


def library_for(*tensors: Tensor) -> Library | None:
    """The kernels that serve these tensors, if they are plain ones of one type on the CPU."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype != dtype or not tensor.is_cpu or type(tensor) not in _TENSORS:
            return None
    return load_library(dtype)


@cache
def load_library(dtype: torch.dtype) -> Library | None:
    if dtype not in _VARIANTS or torch.backends.cpu.get_cpu_capability() not in {"AVX2", "AVX512"}:
        return None
    if os.environ.get("COVEY_CPU_KERNELS") == "0":
        return None
    try:
        return build(_VARIANTS[dtype])
    except (OSError, subprocess.SubprocessError) as error:
        log.info("No C compiler with OpenMP was usable (%s), so PyTorch's kernels serve.", type(error).__name__)
        return None


def build(options: list[str]) -> Library:
    """Binaries are kept by a digest of sources, compiler and CPU, since a home folder may serve several machines."""
    command = [os.environ.get("CC", "cc"), *_FLAGS, *options]
    target = _run([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines()
    sources = sorted(_FOLDER.glob("*.[ch]"))
    digest = hashlib.sha256(b"".join([repr(command).encode(), *sorted(target), *map(Path.read_bytes, sources)]))
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    kept = cache_home / "covey" / f"kernels-{digest.hexdigest()[:24]}.so"
    with suppress(OSError):
        return Library(kept)
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, kept.name)
        _run([*command, *(str(source) for source in sources if source.suffix == ".c"), "-lm", "-o", str(binary)])
        with suppress(OSError):
            _keep(binary, kept)
        return Library(binary)


def _keep(binary: Path, kept: Path) -> None:
    """Ranks may all build at once, so the file appears whole or not at all."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
        draft = Path(folder, kept.name)
        draft.write_bytes(binary.read_bytes())
        draft.replace(kept)


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, capture_output=True, timeout=300).stdout
