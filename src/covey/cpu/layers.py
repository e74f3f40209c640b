"""Puts the kernels of `layers.c` in place of stock RMS norms and gated MLPs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from covey.cpu.library import Library, library_for


def fuse(decoder: nn.Module, fused: bool) -> None:
    """Many families repeat Llama's code for these modules word for word, and only those are touched."""
    for module in decoder.modules():
        if (own := _replacement(module)) is None:
            continue
        if fused and "forward" not in vars(module):
            module.forward = partial(own, module)
        elif not fused and getattr(module.forward, "func", None) is own:
            del module.forward


def _replacement(module: nn.Module) -> Callable[[Any, Tensor], Tensor] | None:
    if _same_code(type(module).forward, LlamaRMSNorm.forward):
        return _run_norm
    if _same_code(type(module).forward, LlamaMLP.forward) and type(module.act_fn) in (nn.SiLU, SiLUActivation):
        return _run_mlp
    return None


def _same_code(function: Any, model: Any) -> bool:
    code = getattr(function, "__code__", None)
    return all(
        getattr(code, part, None) == getattr(model.__code__, part) for part in ("co_code", "co_names", "co_consts")
    )


def _run_norm(module: Any, states: Tensor) -> Tensor:
    weight = module.weight
    library = library_for(states, weight)
    if library is None or weight.shape != states.shape[-1:] or len(weight) % library.lanes:
        return type(module).forward(module, states)  # type: ignore[no-any-return]
    run = Norm.apply if torch.is_grad_enabled() else _norm
    return run(states.contiguous(), weight.contiguous(), module.variance_epsilon, library)


def _run_mlp(module: Any, states: Tensor) -> Tensor:
    gates, ups = module.gate_proj(states), module.up_proj(states)
    library = library_for(gates, ups)
    if library is None or gates.shape != ups.shape or gates.shape[-1] % library.lanes:
        gated = module.act_fn(gates) * ups
    else:
        gated = (Gate.apply if torch.is_grad_enabled() else _gate)(gates.contiguous(), ups.contiguous(), library)
    return module.down_proj(gated)  # type: ignore[no-any-return]


def _norm(states: Tensor, weight: Tensor, epsilon: float, library: Library) -> Tensor:
    output, width = torch.empty_like(states), states.shape[-1]
    library.run("norm", states, weight, output, states.numel() // width, width, epsilon)
    return output


def _gate(gates: Tensor, ups: Tensor, library: Library) -> Tensor:
    output = torch.empty_like(gates)
    library.run("gate", gates, ups, output, gates.numel())
    return output


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float, library: Library) -> Tensor:
        ctx.save_for_backward(states, weight)
        ctx.epsilon, ctx.library = epsilon, library
        return _norm(states, weight, epsilon, library)

    @staticmethod
    def rebuild(ctx: Any) -> Tensor:
        states, weight = ctx.saved_tensors
        return _norm(states, weight, ctx.epsilon, ctx.library)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        by_states, sums = (
            torch.empty_like(states),
            torch.zeros(torch.get_num_threads(), len(weight), dtype=torch.float32),
        )
        sizes = states.numel() // len(weight), len(weight)
        ctx.library.run("norm_backward", states, weight, grad.contiguous(), by_states, sums, *sizes, ctx.epsilon)
        return by_states, sums.sum(0).to(weight.dtype), None, None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, ups: Tensor, library: Library) -> Tensor:
        ctx.save_for_backward(gates, ups)
        ctx.library = library
        return _gate(gates, ups, library)

    @staticmethod
    def rebuild(ctx: Any) -> Tensor:
        gates, ups = ctx.saved_tensors
        return _gate(gates, ups, ctx.library)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, ups = ctx.saved_tensors
        by_gates, by_ups = torch.empty_like(gates), torch.empty_like(ups)
        ctx.library.run("gate_backward", gates, ups, grad.contiguous(), by_gates, by_ups, gates.numel())
        return by_gates, by_ups, None
