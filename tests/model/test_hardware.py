import os
import subprocess
import sys

import pytest
import torch

GROWTH = """
import sys, psutil, torch
from covey.config.model import ModelConfig
from covey.model.loading import load_model

load_model(ModelConfig(name=sys.argv[1]), torch.device("cpu"))
for rows in range(100, 700):
    torch.ones(rows, 64, dtype=torch.bfloat16) @ torch.ones(64, 64, dtype=torch.bfloat16)
    if rows in (200, 699):
        print(psutil.Process().memory_info().rss >> 20)
"""


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs a CPU with bfloat16")
def test_products_of_ever_new_shapes_do_not_fill_memory(tiny_model):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    output = subprocess.check_output([sys.executable, "-c", GROWTH, tiny_model], env=environment, text=True)
    early, late = map(int, output.split())
    assert late - early < 20
