"""The matrix-product floor: a step's unavoidable arithmetic, at the best speed that this machine multiplies."""

import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from benchmarks.workloads import GROUP_SIZE, PICTURE_SIDE, UNSPLIT, Workload

_PASSES = 4
"""In units of a forward pass: sampling, the training pass, and its backward pass, which costs two."""


def step_flops(workload: Workload) -> float:
    """The linear layers' products, with each prompt counted once and the head on sampled positions only."""
    config = AutoConfig.from_pretrained(workload.model)
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if workload.has_pictures else AutoModelForCausalLM).from_config(config)
    body, head = _linear_weights(model.get_decoder()), model.get_output_embeddings().weight.numel()
    sampled = workload.prompts_per_step * GROUP_SIZE * workload.new_tokens
    products = body * (sum(map(len, _prompts(workload))) + sampled) + head * sampled
    if workload.has_pictures:
        patches = workload.prompts_per_step * (PICTURE_SIDE // config.vision_config.patch_size) ** 2
        products += _linear_weights(model.model.vision_model) * patches
        products += _linear_weights(model.model.connector) * patches // config.scale_factor**2
    return 2 * _PASSES * products


def _linear_weights(module: torch.nn.Module) -> int:
    return sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, torch.nn.Linear))


def _prompts(workload: Workload) -> list[list[int]]:
    conversations = [row["prompt"] for row in workload.rows(1)]
    if not workload.has_pictures:
        tokenizer = AutoTokenizer.from_pretrained(workload.model)
        return tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    for [message], row in zip(conversations, workload.rows(1), strict=True):
        message["content"] = [{"type": "image", "image": row["image"]}, {"type": "text", "text": message["content"]}]
    processor = AutoProcessor.from_pretrained(workload.model, **UNSPLIT)
    return processor.apply_chat_template(conversations, add_generation_prompt=True, tokenize=True)


def peak_flops(dtype: torch.dtype, device: torch.device) -> float:
    """The best of twenty large products."""
    size = 8192 if device.type == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, dtype=dtype, device=device), []
    for _ in range(20):
        began = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)
