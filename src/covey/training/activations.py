"""Decides for how many positions a pass can keep every layer's activations. A longer one checkpoints some layers."""

import math
from typing import Any

import torch

from covey.config.schema import Config
from covey.model.network import Network
from covey.model.quantization import held_bytes
from covey.model.sizes import layer_configs
from covey.policy.base import Policy
from covey.ranks.hardware import memory_bytes


def plan_checkpointing(policy: Policy, config: Config, device: torch.device, dtype: torch.dtype, shards: int) -> None:
    """`shards` is the number of ranks over which each weight is split."""
    state = sum(held_bytes(w, dtype) + 16 * w.numel() * w.requires_grad for w in policy.parameters())
    free = 0.7 * memory_bytes(device) - state / shards
    if shards > 1 and config.parallel.sharding == "zero2":
        free -= dtype.itemsize * sum(w.numel() for w in policy.parameters())
    setting = config.model.gradient_checkpointing
    for network in (module for module in policy.modules() if isinstance(module, Network)):
        values = sum(values_per_position(layer, network.fast) for layer in layer_configs(network.config))
        fitting = free / (values * dtype.itemsize)
        network.checkpoint_above = fitting if setting == "auto" else 0 if setting else math.inf


def values_per_position(config: Any, fast: bool = False) -> int:
    """An upper estimate of what one layer keeps for its backward pass, in values of a two-byte compute type."""

    def size(*names: str) -> int:
        return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)

    width = max(size("hidden_size"), size("num_attention_heads") * size("head_dim"))
    inner = size("intermediate_size") or 4 * width
    # Each expert that a position visits gets a copy of it, and gives a result of its own.
    experts = size("num_experts_per_tok", "top_k_experts", "moe_topk")
    routed = experts * (4 * size("hidden_size") + 8 * (size("moe_intermediate_size") or inner))
    # On the plain path, a recurrent layer keeps many float32 tensors as wide as its values.
    heads = size("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")
    recurrent = (16 if fast else 64) * heads * size("linear_value_head_dim", "mamba_head_dim", "mamba_d_head")
    return 14 * width + 4 * inner + routed + recurrent
