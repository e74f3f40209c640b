"""Builds and calls `skinny.c`. Where that cannot be done, `load_kernel` gives None and a library kernel serves."""

import ctypes
import logging
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

log = logging.getLogger(__name__)

_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


class Kernel:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.panel: int = library.panel_width()
        """It serves weights whose number of rows is a multiple of this."""
        self._multiply = library.multiply
        self._multiply.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_ssize_t] * 3, ctypes.c_int]
        self._multiply.restype = None

    def pack(self, weight: Tensor) -> Tensor:
        """[width, depth] to [width / panel, depth, panel]."""
        return weight.detach().reshape(-1, self.panel, weight.shape[1]).transpose(1, 2).contiguous()

    def multiply(self, panels: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        count, depth, panel = panels.shape
        if inputs.dtype != torch.float32 or inputs.shape[-1] != depth or not inputs.is_cpu:
            raise ValueError(f"Expected float32 rows of width {depth} on the CPU, got {inputs.dtype} {inputs.shape}.")
        inputs = inputs.contiguous()
        outputs = inputs.new_empty((*inputs.shape[:-1], count * panel))
        if rows := inputs.numel() // depth:
            addresses = inputs.data_ptr(), panels.data_ptr(), None if bias is None else bias.data_ptr()
            self._multiply(*addresses, outputs.data_ptr(), rows, depth, count * panel, torch.get_num_threads())
        return outputs


@cache
def load_kernel() -> Kernel | None:
    """Compiles once in each process, which takes under a second: a stored binary might meet another CPU."""
    if torch.backends.cpu.get_cpu_capability() not in {"AVX2", "AVX512"}:
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            binary = Path(folder) / "skinny.so"
            command = [os.environ.get("CC", "cc"), *_FLAGS, str(Path(__file__).with_suffix(".c")), "-o", str(binary)]
            subprocess.run(command, check=True, capture_output=True, timeout=120)
            kernel = Kernel(ctypes.CDLL(str(binary)))
    except (OSError, subprocess.SubprocessError) as error:
        log.info("No C compiler with OpenMP was usable (%s), so decoding uses oneDNN.", type(error).__name__)
        return None
    # Small integers, whose products are exact.
    weight = (torch.arange(2 * kernel.panel * 5, dtype=torch.float32) % 7).view(-1, 5)
    inputs, bias = weight[:11] - 3, weight[:, 0].contiguous()
    agrees = torch.equal(kernel.multiply(kernel.pack(weight), bias, inputs), linear(inputs, weight, bias))
    return kernel if agrees else None
