"""The kernels between a layer's matrix products.

Each finishes the `Product` before it as it loads, so neither LoRA nor a quantised product's scales
cost a pass over memory. The norm can also round its result to FP8 for the product after it.

`gates.py` leaves that to `quantize_rows`. A scale needs a whole row in one program, and with rows
as wide as the MLP's, doing both at once cost an 8B Llama on an H100 2% of its throughput.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.common import BASE, count_splits, load_product
from loramux_kernels.gpu.fp8 import fp8_scale, portable, to_fp8
from loramux_kernels.operands import FP8, Activations, Branch, Product, RmsNorm

# A kernel takes `Activations` as one tuple, which these index.
VALUES, CODES, SCALES = map(tl.constexpr, range(3))

_BLOCK = 1024


def _add_room_for_fp8(values: Tensor) -> Activations:
    scales = values.new_empty(len(values), dtype=torch.float32)
    return Activations(values, torch.empty_like(values, dtype=FP8), scales)


def _count_warps(block: int) -> int:
    return min(max(block // 256, 1), 16)


@triton.jit
def _store_fp8(
    out: tl.tuple, row: tl.tensor, columns: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """`x` is a whole row, with zeros past its end."""
    scale = fp8_scale(tl.max(tl.abs(x.to(tl.float32))))
    codes = to_fp8(x.to(tl.float32) * (1 / scale), out[CODES].dtype.element_ty)
    tl.store(out[CODES] + row * WIDTH + columns, codes, mask=columns < WIDTH)
    tl.store(out[SCALES] + row, scale)


def weight_stride(norm: RmsNorm | None) -> int:
    return norm.weight.shape[1] if norm and norm.weight.dim() == 2 else 0


@triton.jit
def rms_norm(
    x: tl.tensor, weight: tl.tensor, eps: tl.tensor, OFFSET: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Along the last dimension, in which `x` has zeros past `WIDTH`."""
    normed = x * tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=len(x.shape) > 1) / WIDTH + eps)
    return normed * (weight.to(tl.float32) + OFFSET if OFFSET != 0 else weight.to(tl.float32))


@triton.jit
def _add_rms_norm_kernel(
    residual_ptr: tl.tensor,
    branch: tl.tuple,
    weight_ptr: tl.tensor,
    out: tl.tuple,
    branch_scale: tl.tensor,
    eps: tl.tensor,
    branch_weight_ptr: tl.tensor,
    stream_scale: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    BRANCH_WEIGHT_STRIDE: tl.constexpr,
    BRANCH_OFFSET: tl.constexpr,
    BRANCH_EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    offsets, inside = row * WIDTH + columns, columns < WIDTH
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + row * WEIGHT_STRIDE + columns, mask=inside, other=0.0)
    residual = tl.load(residual_ptr + offsets, mask=inside, other=0.0)
    if branch[BASE] is not None:
        added = load_product(branch, row, columns, inside, WIDTH, NUM_SPLITS)
        if branch_weight_ptr is not None:
            branch_weight_ptr += row * BRANCH_WEIGHT_STRIDE
            branch_weight = tl.load(branch_weight_ptr + columns, mask=inside, other=0.0)
            added = rms_norm(added, branch_weight, BRANCH_EPS, BRANCH_OFFSET, WIDTH)
        total = residual.to(tl.float32) + branch_scale * added
        if stream_scale is not None:
            total *= stream_scale
        residual = total.to(residual.dtype)
        tl.store(residual_ptr + offsets, residual, mask=inside)
    x = residual.to(tl.float32)
    if weight_ptr is not None:
        x = rms_norm(x, weight, eps, OFFSET, WIDTH)
    normed = x.to(residual.dtype)
    tl.store(out[VALUES] + offsets, normed, mask=inside)
    if out[CODES] is not None:
        _store_fp8(out, row, columns, normed, WIDTH)


def add_rms_norm(
    residual: Tensor, branch: Branch | None, norm: RmsNorm | None, with_fp8: bool
) -> Activations:
    num_rows, width = residual.shape
    values, block = residual.new_empty(num_rows, width), triton.next_power_of_2(width)
    out = _add_room_for_fp8(values) if with_fp8 else Activations(values)
    product, scale, branch_norm, stream_scale = branch or (None, 1.0, None, 1.0)
    _add_rms_norm_kernel[(num_rows,)](
        residual,
        tuple(product or [None]),
        norm.weight if norm else None,
        tuple(map(portable, out)),
        float(scale),
        norm.eps if norm else 0.0,
        branch_norm.weight if branch_norm else None,
        None if stream_scale == 1 else float(stream_scale),
        NUM_SPLITS=count_splits(product) if product else 1,
        WEIGHT_STRIDE=weight_stride(norm),
        OFFSET=norm.offset if norm else 0.0,
        BRANCH_WEIGHT_STRIDE=weight_stride(branch_norm),
        BRANCH_OFFSET=branch_norm.offset if branch_norm else 0.0,
        BRANCH_EPS=branch_norm.eps if branch_norm else 0.0,
        WIDTH=width,
        BLOCK=block,
        num_warps=_count_warps(block),
    )
    return out


@triton.jit
def _quantize_rows_kernel(x: tl.tuple, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x[VALUES] + row * WIDTH + columns, mask=columns < WIDTH, other=0.0)
    _store_fp8(x, row, columns, values, WIDTH)


def quantize_rows(x: Tensor) -> Activations:
    out, block = _add_room_for_fp8(x), triton.next_power_of_2(x.shape[1])
    _quantize_rows_kernel[(len(x),)](
        tuple(map(portable, out)), WIDTH=x.shape[1], BLOCK=block, num_warps=_count_warps(block)
    )
    return out


@triton.jit
def _finish_product_kernel(
    product: tl.tuple,
    out_ptr: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = load_product(product, row, columns, columns < WIDTH, WIDTH, NUM_SPLITS)
    tl.store(out_ptr + row * WIDTH + columns, x.to(out_ptr.dtype.element_ty), mask=columns < WIDTH)


def finish_product(product: Product) -> Tensor:
    base = product.base
    if base.dim() == 2 and all(term is None for term in product[1:]):
        return base
    out = base.new_empty(len(base), base.shape[-1])
    _finish_product_kernel[len(out), triton.cdiv(out.shape[1], _BLOCK)](
        tuple(product), out, NUM_SPLITS=count_splits(product), WIDTH=out.shape[1], BLOCK=_BLOCK
    )
    return out
