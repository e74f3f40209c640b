"""RMS norm, the SiLU gate and the rotary embedding in Triton, each one launch in either direction.

The formulas are those of `cpu/layers.c`. Counts of rows are not specialised on, so no new batch size compiles anything.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels import twins
from covey.kernels.cuda.trust import noise, side_by_side, trusted
from covey.kernels.recompute import cheap

_WIDEST = 1 << 14
_TILE = 1024
_PARTS = 1024
"""The most programs that share the sum of a norm's weight gradient."""
_HEADS = 8


def norm(states: Tensor, weight: Tensor, epsilon: float, centred: bool = False) -> Tensor | None:
    def compare() -> Any:
        return side_by_side(_Norm.apply, twins.norm, noise(states, (37, width), (width,)), epsilon, centred)

    width = states.shape[-1]
    fits = _alike(states, weight) and weight.shape == (width,) and width <= _WIDEST
    if not (fits and trusted("CUDA's RMS norm", (states.device, width, centred), states.dtype, compare)):
        return None
    if not torch.is_grad_enabled():
        return _norm(states, weight.contiguous(), epsilon, centred)
    return cheap(lambda *tensors: _Norm.apply(*tensors, epsilon, centred), states.contiguous(), weight.contiguous())


def gate(gates: Tensor, ups: Tensor) -> Tensor | None:
    def compare() -> Any:
        return side_by_side(_Gate.apply, twins.gate, noise(gates, *[(5, gates.shape[-1])] * 2))

    fits = _alike(gates, ups) and gates.shape == ups.shape
    if not (fits and trusted("CUDA's gate", (gates.device, gates.shape[-1]), gates.dtype, compare)):
        return None
    return cheap(_Gate.apply if torch.is_grad_enabled() else _gate, gates, ups)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    def compare() -> Any:
        *inputs, cos, sin = noise(query, (1, heads, 5, width), (1, key_heads, 5, width), *[(1, 5, width)] * 2)
        return side_by_side(_Rotation.apply, twins.rotate, inputs, cos, sin)

    (batch, heads, positions, width), key_heads = query.shape, key.shape[1]
    fits = batch == 1 and cos.shape == sin.shape == key.shape[:1] + key.shape[2:] == (1, positions, width)
    if not (fits and _alike(query, key, cos, sin)) or width % 2 or cos.requires_grad or sin.requires_grad:
        return None
    if not trusted("CUDA's rotary embedding", (query.device, heads, key_heads, width), query.dtype, compare):
        return None
    run = _Rotation.apply if torch.is_grad_enabled() else _rotate
    return run(query, key, cos.contiguous(), sin.contiguous())


def _alike(*tensors: Tensor) -> bool:
    dtype = tensors[0].dtype
    return dtype.itemsize <= 4 and all(tensor.dtype == dtype and tensor.numel() for tensor in tensors)


def _unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _norm_tile(width: int) -> dict[str, int]:
    """Narrow rows, such as a head's, go several to a program."""
    columns = triton.next_power_of_2(width)
    return {"WIDTH": width, "ROWS": max(1, _TILE // columns), "COLUMNS": columns, "num_warps": _warps(columns)}


def _warps(columns: int) -> int:
    return min(16, max(4, columns // 256))


def _norm(states: Tensor, weight: Tensor, epsilon: float, centred: bool) -> Tensor:
    """[1, T, heads, D] may be a part of a wider product's rows, and is then read where it lies."""
    output, rows, tile = states.new_empty(states.shape), states.numel() // len(weight), _norm_tile(len(weight))
    if not states.is_contiguous() and states.dim() == 4 and len(states) == 1 and states[0, 0].is_contiguous():
        layout = states.stride(1), states.shape[2]
    else:
        states, layout = states.contiguous(), (len(weight), 1)
    _norm_forward[(triton.cdiv(rows, tile["ROWS"]),)](states, weight, output, rows, epsilon, *layout, centred, **tile)
    return output


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float, centred: bool) -> Tensor:
        ctx.save_for_backward(states, weight)
        ctx.settings = epsilon, centred
        return _norm(states, weight, epsilon, centred)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        rows, tile = states.numel() // len(weight), _norm_tile(len(weight))
        parts = min(_PARTS, triton.cdiv(rows, tile["ROWS"]))
        by_states, sums = torch.empty_like(states), weight.new_empty(parts, len(weight), dtype=torch.float32)
        _norm_backward[(parts,)](states, weight, grad.contiguous(), by_states, sums, rows, *ctx.settings, **tile)
        return by_states, sums.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None, None, None


@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    states, weight, output, rows, epsilon, stride, HEADS: tl.constexpr,
    CENTRED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
    source = states + (row // HEADS).to(tl.int64) * stride + row % HEADS * WIDTH + column
    x = tl.load(source, inside, other=0.0).to(tl.float32)
    w = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    unit = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    if CENTRED:
        w += 1
    else:
        unit = unit.to(output.dtype.element_ty).to(tl.float32)
    tl.store(output + at, w * unit, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    states, weight, by_output, by_states, sums, rows, epsilon,
    CENTRED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    w = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    if CENTRED:
        w += 1
    by_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
        x = tl.load(states + at, inside, other=0.0).to(tl.float32)
        by_y = tl.load(by_output + at, inside, other=0.0).to(tl.float32)
        scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon), 0.0)
        unit = x * scale
        by_weight += by_y * unit
        share = tl.sum(w * by_y * unit, 1)[:, None] / WIDTH
        tl.store(by_states + at, (w * by_y - unit * share) * scale, inside)
    tl.store(sums + tl.program_id(0) * WIDTH + column, tl.sum(by_weight, 0)[None, :], column < WIDTH)


def _run_gate(kernel: Any, gates: Tensor, ups: Tensor, *others: Tensor) -> None:
    """Gates and ups may be the halves of one product's rows, so they are read where they lie."""
    width = gates.shape[-1]
    gates, ups = (_unit_stride(tensor.reshape(-1, width)) for tensor in (gates, ups))
    grid = len(gates), triton.cdiv(width, _TILE)
    kernel[grid](gates, ups, *others, gates.stride(0), ups.stride(0), width, _TILE)


def _gate(gates: Tensor, ups: Tensor) -> Tensor:
    output = gates.new_empty(gates.shape)
    _run_gate(_gate_forward, gates, ups, output)
    return output


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, ups: Tensor) -> Tensor:
        ctx.save_for_backward(gates, ups)
        return _gate(gates, ups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        by_gates, by_ups = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
        _run_gate(_gate_backward, *ctx.saved_tensors, grad.contiguous(), by_gates, by_ups)
        return by_gates, by_ups


@triton.jit
def _gate_forward(gates, ups, output, gate_stride, up_stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    g = tl.load(gates + row * gate_stride + column, column < WIDTH, other=0.0).to(tl.float32)
    u = tl.load(ups + row * up_stride + column, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, g * tl.sigmoid(g) * u, column < WIDTH)


@triton.jit
def _gate_backward(
    gates, ups, by_output, by_gates, by_ups, gate_stride, up_stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = row * WIDTH + column, column < WIDTH
    g = tl.load(gates + row * gate_stride + column, inside, other=0.0).to(tl.float32)
    u = tl.load(ups + row * up_stride + column, inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    common = tl.load(by_output + at, inside, other=0.0).to(tl.float32) * sigmoid
    tl.store(by_ups + at, common * g, inside)
    tl.store(by_gates + at, common * u * (1 + g * (1 - sigmoid)), inside)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, back: bool = False) -> tuple[Tensor, Tensor]:
    """The results lie in memory position by position, as attention takes them."""
    query, key = _unit_stride(query), _unit_stride(key)
    (_, heads, positions, width), key_heads = query.shape, key.shape[1]
    outputs = [query.new_empty(1, positions, count, width).transpose(1, 2) for count in (heads, key_heads)]
    strides = *query.stride()[1:3], *key.stride()[1:3]
    sizes = heads, key_heads, width // 2, _HEADS, triton.next_power_of_2(width // 2)
    grid = positions, triton.cdiv(max(heads, key_heads), _HEADS)
    _rotate_both[grid](query, key, cos, sin, *outputs, *strides, back, *sizes)
    return outputs[0], outputs[1]


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.turn_back = partial(_rotate, cos=cos, sin=sin, back=True)
        return _rotate(query, key, cos, sin)

    @staticmethod
    def backward(ctx: Any, by_query: Tensor, by_key: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.turn_back(by_query, by_key), None, None


@triton.jit
def _rotate_both(
    query, key, cos, sin, new_query, new_key, query_head, query_position, key_head, key_position, BACK: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    position, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    head, at = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], position * 2 * HALF + column
    inside = column < HALF
    low, high = tl.load(cos + at, inside).to(tl.float32), tl.load(cos + at + HALF, inside).to(tl.float32)
    up, down = -tl.load(sin + at, inside).to(tl.float32), tl.load(sin + at + HALF, inside).to(tl.float32)
    if BACK:
        up, down = down, up
    source = query + position * query_position + head * query_head + column
    target = new_query + (position * HEADS + head) * 2 * HALF + column
    _turn(source, target, inside & (head < HEADS), low, high, up, down, HALF)
    source = key + position * key_position + head * key_head + column
    target = new_key + (position * KEY_HEADS + head) * 2 * HALF + column
    _turn(source, target, inside & (head < KEY_HEADS), low, high, up, down, HALF)


@triton.jit
def _turn(source, target, inside, low, high, up, down, HALF: tl.constexpr):
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    tl.store(target, first * low + second * up, inside)
    tl.store(target + HALF, second * high + first * down, inside)
