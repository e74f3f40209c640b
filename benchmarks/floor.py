"""The matrix-product floor: a step's unavoidable arithmetic, at the best speed that this machine multiplies."""

import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import GROUP_SIZE, Workload

_PASSES = 4
"""In units of a forward pass: sampling, the training pass, and its backward pass, which costs two."""


def step_flops(workload: Workload) -> float:
    """The linear layers' products, with each prompt counted once and the head on sampled positions only."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(workload.model))
    body = sum(layer.weight.numel() for layer in model.get_decoder().modules() if isinstance(layer, torch.nn.Linear))
    head = model.get_output_embeddings().weight.numel()
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    prompts = tokenizer.apply_chat_template([row["prompt"] for row in workload.rows(1)], add_generation_prompt=True)
    sampled = workload.prompts_per_step * GROUP_SIZE * workload.new_tokens
    return 2 * _PASSES * (body * (sum(map(len, prompts["input_ids"])) + sampled) + head * sampled)


def peak_flops(dtype: torch.dtype, device: torch.device) -> float:
    """The best of twenty large products."""
    size = 8192 if device.type == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, dtype=dtype, device=device), []
    for _ in range(20):
        began = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)
