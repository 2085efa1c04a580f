"""The gated delta rule. A decode applies it as written, reading and writing the state once.

A prefill takes a block of tokens at a time, so that the work is matrix products. With G the running
sum of a block's log decays, D[i, j] = exp(G[i] - G[j]), and S the state before the block:

    A = below the diagonal(strength * K Kᵀ * D)
    U = (I + A)⁻¹ (strength * (V - exp(G) * K Sᵀ))      what each token writes
    out = exp(G) * Q Sᵀ + up to the diagonal(Q Kᵀ * D) U
    S = exp(G[last]) * S + Uᵀ (exp(G[last] - G) * K)

The inverses do not depend on S, so one kernel finds them for all blocks at once. A second walks
each sequence, with some rows of one head's S in registers.

Where keys repeat, the rows of U nearly cancel. So the products with U or the inverse, which are the
small ones, keep float32's precision in a 16-bit model too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.common import (
    BATCH_SLOT,
    FIRST_POSITION,
    FIRST_ROW,
    NUM_ROWS,
    TILE_COLUMNS,
    StatePaging,
    count_splits,
    load_product,
    locate_state_line,
    prefilling_beside,
)
from loramux_kernels.interface import DeltaHeads, SequenceTiles
from loramux_kernels.operands import Product
from loramux_kernels.paging import PagedState
from loramux_kernels.tiles import Tiles

# Tuned on an H100 at Qwen3.5 9B's shape. With one warp a decode's sums cross no shared memory, and
# it moves 2,900 GB/s to four warps' 1,790. Blocks of 16 tokens beat blocks of 32 by a tenth.
_BLOCK_TOKENS, _BLOCK_VALUES = 16, 32
_PREFILL_WARPS, _DECODE_WARPS = 4, 1
_INVERSES_PER_CHUNK = 16  # programs


class _Sizes(NamedTuple):
    """The kernels take these as one constant."""

    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    block_keys: int
    qkv_width: int
    gates_width: int
    num_splits: int


@triton.jit
def _load_unit_vectors(
    qkv_ptr: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    head: tl.tensor,
    IS_KEY: tl.constexpr,
    Z: tl.constexpr,
) -> tl.tensor:
    """One value head's queries or keys, [rows, block_keys]."""
    BLOCK_KEYS: tl.constexpr = Z.block_keys
    dims = tl.arange(0, BLOCK_KEYS)[None, :]
    first = (IS_KEY * Z.num_key_heads + head // (Z.num_heads // Z.num_key_heads)) * Z.key_dim
    ptrs = qkv_ptr + rows[:, None] * Z.qkv_width + first + dims
    x = tl.load(ptrs, mask=inside[:, None] & (dims < Z.key_dim), other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + 1e-6)


@triton.jit
def _load_gates(
    gates: tl.tuple,
    rates_ptr: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    head: tl.tensor,
    Z: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Strengths and log decays, [rows]. Outside the chunk both are 0, which leaves S alone."""
    WIDTH: tl.constexpr = Z.gates_width
    NUM_SPLITS: tl.constexpr = Z.num_splits
    columns = tl.zeros(rows.shape, tl.int32) + head + (WIDTH - 2 * Z.num_heads)
    b = load_product(gates, rows, columns, inside, WIDTH, NUM_SPLITS)
    a = load_product(gates, rows, columns + Z.num_heads, inside, WIDTH, NUM_SPLITS)
    a += tl.load(rates_ptr + Z.num_heads + head)
    log_decays = tl.load(rates_ptr + head) * tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
    return tl.where(inside, tl.sigmoid(b), 0.0), tl.where(inside, log_decays, 0.0)


@triton.jit
def _open_state(
    state: tl.tuple,
    tile_ptr: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    Z: tl.constexpr,
    PAGING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Some rows of a head's S, [values, block_keys], with the pointers and mask to store them."""
    pool_ptr, page_tables_ptr, table_stride, first_line = state
    BLOCK_KEYS: tl.constexpr = Z.block_keys
    table_ptr = page_tables_ptr + tl.load(tile_ptr + BATCH_SLOT).to(tl.int64) * table_stride
    start = locate_state_line(table_ptr, first_line + head, PAGING)
    dims = tl.arange(0, BLOCK_KEYS)[None, :]
    ptrs = pool_ptr + start + values[:, None] * Z.key_dim + dims
    mask = (values[:, None] < Z.value_dim) & (dims < Z.key_dim)
    has_begun = tl.load(tile_ptr + FIRST_POSITION) > 0
    return tl.load(ptrs, mask=mask & has_begun, other=0.0), ptrs, mask


@triton.jit
def _block_rows(
    tile_ptr: tl.tensor, start: tl.tensor, BLOCK_TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Rows of the batch, all of them in the chunk, and which are not mere repeats of its first."""
    offsets = start + tl.arange(0, BLOCK_TOKENS)
    inside = offsets < tl.load(tile_ptr + NUM_ROWS)
    return tl.load(tile_ptr + FIRST_ROW).to(tl.int64) + tl.where(inside, offsets, 0), inside


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def _decays_between(sums: tl.tensor, BLOCK_TOKENS: tl.constexpr) -> tl.tensor:
    """D, with zeros above the diagonal."""
    tokens = tl.arange(0, BLOCK_TOKENS)
    is_earlier = tokens[None, :] <= tokens[:, None]
    return tl.exp(tl.where(is_earlier, sums[:, None] - sums[None, :], float("-inf")))


@triton.jit(do_not_specialize=["table_stride", "first_line"])
def _delta_decode_kernel(
    qkv_ptr: tl.tensor,
    gates: tl.tuple,
    rates_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    table_stride: tl.tensor,
    first_line: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    Z: tl.constexpr,
    PAGING: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """One program: some rows of one head's S, for its share of the tiles."""
    values, head = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES), tl.program_id(1)
    state = pool_ptr, page_tables_ptr, table_stride, first_line
    columns, in_head = head * Z.value_dim + values, values < Z.value_dim
    for tile in range(tl.program_id(2), tl.load(count_ptr), tl.num_programs(2)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        s, s_ptrs, s_mask = _open_state(state, tile_ptr, head, values, Z, PAGING)
        for offset in range(tl.load(tile_ptr + NUM_ROWS)):
            row, inside = _block_rows(tile_ptr, offset, 1)
            q = _load_unit_vectors(qkv_ptr, row, inside, head, 0, Z)
            k = _load_unit_vectors(qkv_ptr, row, inside, head, 1, Z)
            v_ptrs = qkv_ptr + row * Z.qkv_width + 2 * Z.num_key_heads * Z.key_dim + columns
            v = tl.load(v_ptrs, mask=in_head, other=0.0).to(tl.float32)
            strength, log_decay = _load_gates(gates, rates_ptr, row, inside, head, Z)

            s *= tl.exp(log_decay)[:, None]
            s += (strength * (v - tl.sum(s * k, axis=1)))[:, None] * k
            out = (tl.sum(s * q, axis=1) * Z.key_dim**-0.5).to(out_ptr.dtype.element_ty)
            tl.store(out_ptr + row * Z.num_heads * Z.value_dim + columns, out, mask=in_head)
        tl.store(s_ptrs, s, mask=s_mask)


@triton.jit
def _delta_inverse_kernel(
    qkv_ptr: tl.tensor,
    gates: tl.tuple,
    rates_ptr: tl.tensor,
    inverses_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    Z: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    NUM_DOUBLINGS: tl.constexpr,
) -> None:
    """One program: one head, in its share of the blocks of its share of the tiles."""
    head, tokens = tl.program_id(1), tl.arange(0, BLOCK_TOKENS)
    i, j = tokens[:, None], tokens[None, :]
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    PRECISION: tl.constexpr = "ieee" if dtype == tl.float32 else "tf32x3"
    for tile in range(tl.program_id(2), tl.load(count_ptr), tl.num_programs(2)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        first, step = tl.program_id(0) * BLOCK_TOKENS, tl.num_programs(0) * BLOCK_TOKENS
        for start in range(first, tl.load(tile_ptr + NUM_ROWS), step):
            rows, inside = _block_rows(tile_ptr, start, BLOCK_TOKENS)
            k = _finite(_load_unit_vectors(qkv_ptr, rows, inside, head, 1, Z)).to(dtype)
            strengths, log_decays = _load_gates(gates, rates_ptr, rows, inside, head, Z)
            a = tl.dot(k, tl.trans(k), input_precision="ieee") * _finite(strengths)[:, None]
            a = tl.where(
                j < i, a * _decays_between(tl.cumsum(_finite(log_decays)), BLOCK_TOKENS), 0.0
            )

            # Invert the squares on the diagonal, doubling their size each time. A series in powers
            # of A would be shorter, but its terms grow huge where keys repeat.
            inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -a, 0.0))
            for doubling in tl.static_range(1, NUM_DOUBLINGS):
                corners = tl.where((i ^ j) >> doubling == 1, a, 0.0)
                corners = tl.dot(inverse, corners, input_precision=PRECISION)
                inverse -= tl.dot(corners, inverse, input_precision=PRECISION)
            ptrs = inverses_ptr + (rows[:, None] * Z.num_heads + head) * BLOCK_TOKENS + j
            tl.store(ptrs, inverse, mask=inside[:, None])


@triton.jit(do_not_specialize=["table_stride", "first_line"])
def _delta_prefill_kernel(
    qkv_ptr: tl.tensor,
    gates: tl.tuple,
    rates_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    table_stride: tl.tensor,
    first_line: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    Z: tl.constexpr,
    PAGING: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    inverses_ptr: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """One program: as for a decode."""
    values, head = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES), tl.program_id(1)
    state = pool_ptr, page_tables_ptr, table_stride, first_line
    columns, tokens = (head * Z.value_dim + values)[None, :], tl.arange(0, BLOCK_TOKENS)[None, :]
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    PRECISION: tl.constexpr = "ieee" if dtype == tl.float32 else "tf32x3"
    for tile in range(tl.program_id(2), tl.load(count_ptr), tl.num_programs(2)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        s, s_ptrs, s_mask = _open_state(state, tile_ptr, head, values, Z, PAGING)
        for start in range(0, tl.load(tile_ptr + NUM_ROWS), BLOCK_TOKENS):
            rows, inside = _block_rows(tile_ptr, start, BLOCK_TOKENS)
            mask = inside[:, None] & (values < Z.value_dim)[None, :]
            q = _load_unit_vectors(qkv_ptr, rows, inside, head, 0, Z).to(dtype)
            k = _load_unit_vectors(qkv_ptr, rows, inside, head, 1, Z)
            v_ptrs = qkv_ptr + rows[:, None] * Z.qkv_width + 2 * Z.num_key_heads * Z.key_dim
            v = tl.load(v_ptrs + columns, mask=mask, other=0.0).to(tl.float32)
            strengths, log_decays = _load_gates(gates, rates_ptr, rows, inside, head, Z)
            inverse_ptrs = inverses_ptr + (rows[:, None] * Z.num_heads + head) * BLOCK_TOKENS
            inverse = tl.load(inverse_ptrs + tokens, mask=inside[:, None], other=0.0)

            # In a product, a NaN would reach earlier tokens too. So it is taken out, and put back
            # into the results from its own token on. These are 0 for a sound token.
            faults = tl.sum(0 * k, axis=1) + tl.sum(0 * v, axis=1) + 0 * (strengths + log_decays)
            k, v, log_decays = _finite(k).to(dtype), _finite(v), _finite(log_decays)
            sums, last_sum = tl.cumsum(log_decays), tl.sum(log_decays)
            from_start, old = tl.exp(sums)[:, None], tl.trans(s.to(dtype))

            errors = v - from_start * tl.dot(k, old, input_precision="ieee")
            written = tl.dot(
                inverse, _finite(strengths)[:, None] * errors, input_precision=PRECISION
            )
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores *= _decays_between(sums, BLOCK_TOKENS)
            out = from_start * tl.dot(q, old, input_precision="ieee")
            out = tl.dot(scores, written, out, input_precision=PRECISION)
            out = out * Z.key_dim**-0.5 + tl.cumsum(faults)[:, None]
            out_ptrs = out_ptr + rows[:, None] * Z.num_heads * Z.value_dim + columns
            tl.store(out_ptrs, out.to(dtype), mask=mask)

            lasting = written * tl.exp(last_sum - sums)[:, None]
            s = s * tl.exp(last_sum) + tl.sum(faults)
            s = tl.dot(tl.trans(lasting), k.to(tl.float32), s, input_precision=PRECISION)
        tl.store(s_ptrs, s, mask=s_mask)


def delta_rule(
    qkv: Tensor,
    gates: Product,
    rates: Tensor,
    heads: DeltaHeads,
    state: PagedState,
    tiles: SequenceTiles,
    token_by_token: bool = False,
) -> Tensor:
    _, num_heads, key_dim, value_dim = heads
    out = qkv.new_empty(len(qkv), num_heads, value_dim)
    sizes = _Sizes(
        *heads,
        block_keys=max(triton.next_power_of_2(key_dim), 16),
        qkv_width=qkv.shape[1],
        gates_width=gates.base.shape[-1],
        num_splits=count_splits(gates),
    )
    inputs, constants = (qkv, tuple(gates), rates), (sizes, StatePaging.of(state), _BLOCK_VALUES)
    place = state.pages, state.page_tables, state.page_tables.stride(0), state.first_line

    def launch(kernel: triton.JITFunction, work: Tiles, num_warps: int, *more: object) -> None:
        kernel[triton.cdiv(value_dim, _BLOCK_VALUES), num_heads, work.num_programs](
            *inputs,
            out,
            *place,
            work.table,
            work.count,
            *constants,
            *more,
            num_warps=num_warps,
            num_stages=1,
        )

    def prefill(work: Tiles) -> None:
        if token_by_token:
            return launch(_delta_decode_kernel, work, _DECODE_WARPS)
        inverses = qkv.new_empty(len(qkv), num_heads, _BLOCK_TOKENS, dtype=torch.float32)
        _delta_inverse_kernel[_INVERSES_PER_CHUNK, num_heads, work.num_programs](
            *inputs,
            inverses,
            work.table,
            work.count,
            sizes,
            _BLOCK_TOKENS,
            _BLOCK_TOKENS.bit_length() - 1,
            num_stages=1,
        )
        return launch(_delta_prefill_kernel, work, _PREFILL_WARPS, inverses, _BLOCK_TOKENS)

    with prefilling_beside(tiles, prefill):
        launch(_delta_decode_kernel, tiles.decode, _DECODE_WARPS)
    return out
