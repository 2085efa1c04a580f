"""Gates: an activation of one product, times other values. They load as `elementwise.py`'s do."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.common import count_splits, load_product
from loramux_kernels.gpu.elementwise import (
    rms_norm,
    weight_stride,
)
from loramux_kernels.operands import Activation, Activations, Product, RmsNorm

_BLOCK = 1024


@triton.jit
def apply_gate(
    gate: tl.tensor,
    values: tl.tensor,
    FUNCTION: tl.constexpr,
    SHARPNESS: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """The last three are an `Activation`."""
    if LIMIT != 0:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        values = tl.clamp(values, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1
    if FUNCTION == "sigmoid":
        gate = tl.sigmoid(gate)
    elif FUNCTION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        gate *= tl.sigmoid(gate if SHARPNESS == 1 else SHARPNESS * gate)
    return gate * values


@triton.jit
def _activate_and_multiply_kernel(
    gate_up: tl.tuple,
    out_ptr: tl.tensor,
    FUNCTION: tl.constexpr,
    SHARPNESS: tl.constexpr,
    LIMIT: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = load_product(gate_up, row, columns, columns < WIDTH, 2 * WIDTH, NUM_SPLITS)
    up = load_product(gate_up, row, columns + WIDTH, columns < WIDTH, 2 * WIDTH, NUM_SPLITS)
    gated = apply_gate(gate, up, FUNCTION, SHARPNESS, LIMIT).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * WIDTH + columns, gated, mask=columns < WIDTH)


def activate_and_multiply(gate_up: Product, activation: Activation) -> Activations:
    width = gate_up.base.shape[-1] // 2
    out = gate_up.base.new_empty(len(gate_up.base), width)
    _activate_and_multiply_kernel[len(out), triton.cdiv(width, _BLOCK)](
        tuple(gate_up),
        out,
        *activation,
        NUM_SPLITS=count_splits(gate_up),
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return Activations(out)


@triton.jit
def _gate_heads_kernel(
    heads_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gates: tl.tuple,
    out_ptr: tl.tensor,
    FUNCTION: tl.constexpr,
    SHARPNESS: tl.constexpr,
    LIMIT: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    EPS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    offsets = (row * NUM_HEADS + heads) * HEAD_DIM + dims
    inside = (heads < NUM_HEADS) & (dims < HEAD_DIM)
    x = tl.load(heads_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + row * WEIGHT_STRIDE + dims, mask=dims < HEAD_DIM, other=0.0)
        x = rms_norm(x, weight, EPS, OFFSET, HEAD_DIM)
    columns = FIRST_COLUMN + heads * HEAD_STRIDE + dims
    gate = load_product(gates, row, columns, inside, GATES_WIDTH, NUM_SPLITS)
    gated = apply_gate(gate, x, FUNCTION, SHARPNESS, LIMIT)
    tl.store(out_ptr + offsets, gated.to(out_ptr.dtype.element_ty), mask=inside)


def gate_heads(
    heads: Tensor,
    norm: RmsNorm | None,
    gates: Product,
    activation: Activation,
    first_column: int,
    head_stride: int,
) -> Tensor:
    num_rows, num_heads, head_dim = heads.shape
    out, block_dim = torch.empty_like(heads), triton.next_power_of_2(head_dim)
    block_heads = max(_BLOCK // block_dim, 1)
    _gate_heads_kernel[num_rows, triton.cdiv(num_heads, block_heads)](
        heads,
        norm.weight if norm else None,
        tuple(gates),
        out,
        *activation,
        WEIGHT_STRIDE=weight_stride(norm),
        OFFSET=norm.offset if norm else 0.0,
        EPS=norm.eps if norm else 0.0,
        NUM_SPLITS=count_splits(gates),
        GATES_WIDTH=gates.base.shape[-1],
        FIRST_COLUMN=first_column,
        HEAD_STRIDE=head_stride,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=block_dim,
    )
    return out.flatten(1)
