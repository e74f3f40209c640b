"""Puts the kernels in place of stock linear layers, RMS norms, gated MLPs and rotary embeddings."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb

from covey.cpu.library import Library, library_for
from covey.cpu.products import run_linear

_ROTARY = "apply_rotary_pos_emb"


def fuse(model: nn.Module, fused: bool) -> None:
    """Many families repeat Llama's code for these modules word for word, and only those are touched."""
    for module in model.modules():
        if (own := _replacement(module)) is None:
            continue
        if fused and "forward" not in vars(module):
            module.forward = partial(own, module)
        elif not fused and getattr(module.forward, "func", None) is own:
            del module.forward


def _replacement(module: nn.Module) -> Callable[..., Any] | None:
    if type(module) is nn.Linear:
        return run_linear
    if _same_code(type(module).forward, LlamaRMSNorm.forward):
        return _run_norm
    if _same_code(type(module).forward, LlamaMLP.forward) and type(module.act_fn) in (nn.SiLU, SiLUActivation):
        return _run_mlp
    return _with_own_rotation(inspect.unwrap(type(module).forward))


@cache
def _with_own_rotation(forward: Any) -> Callable[..., Any] | None:
    """An attention module's own code, in a scope where the name of its rotary function means the kernel."""
    if not isinstance(forward, FunctionType) or _ROTARY not in forward.__code__.co_names:
        return None
    stock: Any = forward.__globals__.get(_ROTARY)
    if not _rotates_as_llama(stock):
        return None
    scope = forward.__globals__ | {_ROTARY: partial(_run_rotation, stock)}
    twin = FunctionType(forward.__code__, scope, argdefs=forward.__defaults__, closure=forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def _rotates_as_llama(function: Any) -> bool:
    """By trial, since the `kernels` package hides the function's code."""
    query, key, cos, sin = torch.arange(96.0, device="cpu").sin().view(4, 1, 3, 8)
    inputs = query[None], key[None], cos, sin
    try:
        return all(torch.equal(*pair) for pair in zip(function(*inputs), apply_rotary_pos_emb(*inputs), strict=True))
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False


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


def _run_rotation(stock: Callable[..., Any], *tensors: Any, **options: Any) -> Any:
    library = library_for(*tensors) if len(tensors) == 4 and not options else None
    if library is None:
        return stock(*tensors, **options)
    query, key, cos, sin = tensors
    alike = cos.shape == sin.shape == (1, *query.shape[2:]) == key.shape[:1] + key.shape[2:] and len(query) == 1
    if not alike or cos.requires_grad or sin.requires_grad or cos.shape[-1] % (2 * library.lanes):
        return stock(*tensors)
    run = _Rotation.apply if torch.is_grad_enabled() else _rotate
    angles = cos.contiguous(), sin.contiguous()
    return run(query, *angles, library), run(key, *angles, library)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, library: Library, back: bool = False) -> Tensor:
    """[1, heads, T, D], which lies in memory position by position."""
    source = heads.transpose(1, 2).contiguous()
    output = torch.empty_like(source)
    library.run("rotate", source, cos, sin, output, *source.shape[1:], back)
    return output.transpose(1, 2)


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


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, library: Library) -> Tensor:
        ctx.angles, ctx.library = (cos, sin), library
        return _rotate(heads, cos, sin, library)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return _rotate(grad, cos, sin, ctx.library, back=True), None, None, None
