"""From the QKV product to rotated queries, and to keys and values in their pages, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.common import load_with_delta
from loramux_kernels.interface import HeadNorms, TokenPlaces
from loramux_kernels.paging import PagedKV


@triton.jit
def _norm_weights(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    is_query: tl.tensor,
) -> tl.tensor:
    query_weight = tl.load(query_ptr + offsets, mask=mask, other=0.0)
    key_weight = tl.load(key_ptr + offsets, mask=mask, other=0.0)
    return tl.where(is_query, query_weight, key_weight).to(tl.float32)


@triton.jit
def _keep_values_finite(
    heads: tl.tensor, paired_values: tl.tensor, is_value: tl.tensor
) -> tl.tensor:
    """Move the fault of a value that is not finite to its key. `heads` holds keys and values."""
    is_sound = tl.abs(paired_values.to(heads.dtype)) < float("inf")
    kept = tl.where(is_value & ~(tl.abs(heads) < float("inf")), 0.0, heads)
    return tl.where(is_sound, kept, float("nan")).to(heads.dtype)


@triton.jit(do_not_specialize=["table_stride"])
def _rope_and_store_kernel(
    qkv_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    batch_slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rope_rows_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    table_stride: tl.tensor,
    eps: tl.tensor,
    NORM_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One program: one token, and a block of its heads, counting through q, k and then v.

    Each head is held as two halves. Element i of the halves is the rotary pair (i, i + HALF);
    past HALF, the halves share out the dimensions that do not rotate.
    """
    row = tl.program_id(0).to(tl.int64)
    batch_slot = tl.load(batch_slots_ptr + row).to(tl.int64)
    if batch_slot < 0:
        return
    ALL_HEADS: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    is_query, is_value = heads < NUM_HEADS, heads >= NUM_HEADS + NUM_KV_HEADS
    pairs = tl.arange(0, BLOCK_DIM)[None, :]
    first_dims, second_dims = pairs, pairs + HALF
    if 2 * HALF < HEAD_DIM:
        first_dims = tl.where(pairs < HALF, pairs, pairs + HALF)
        second_dims = tl.where(pairs < HALF, pairs + HALF, pairs + HEAD_DIM // 2)
    in_head = pairs < HEAD_DIM // 2
    inside = (heads < ALL_HEADS) & in_head

    starts = (row * ALL_HEADS + heads) * HEAD_DIM
    first = load_with_delta(qkv_ptr, delta_ptr, starts + first_dims, inside)
    second = load_with_delta(qkv_ptr, delta_ptr, starts + second_dims, inside)
    value_starts, is_key = starts + NUM_KV_HEADS * HEAD_DIM, ~is_query & ~is_value & in_head
    first_values = load_with_delta(qkv_ptr, delta_ptr, value_starts + first_dims, is_key)
    second_values = load_with_delta(qkv_ptr, delta_ptr, value_starts + second_dims, is_key)
    if query_norm_ptr is not None:
        squares = tl.sum(first * first + second * second, axis=1, keep_dims=True)
        inverse_rms = tl.rsqrt(squares / HEAD_DIM + eps)
        query_norm_ptr += row * NORM_STRIDE
        key_norm_ptr += row * NORM_STRIDE
        weights = _norm_weights(query_norm_ptr, key_norm_ptr, first_dims, in_head, is_query)
        first = tl.where(is_value, first, first * inverse_rms * weights)
        weights = _norm_weights(query_norm_ptr, key_norm_ptr, second_dims, in_head, is_query)
        second = tl.where(is_value, second, second * inverse_rms * weights)

    cos_ptrs = cos_sin_ptr + tl.load(rope_rows_ptr + row) * 2 * HALF + pairs
    cos = tl.load(cos_ptrs, mask=pairs < HALF, other=1.0)
    sin = tl.load(cos_ptrs + HALF, mask=pairs < HALF, other=0.0)
    dtype = kv_ptr.dtype.element_ty
    rotated_first = tl.where(is_value, first, first * cos - second * sin).to(dtype)
    rotated_second = tl.where(is_value, second, second * cos + first * sin).to(dtype)

    query_ptrs = queries_ptr + (row * NUM_HEADS + heads) * HEAD_DIM
    tl.store(query_ptrs + first_dims, rotated_first, mask=inside & is_query)
    tl.store(query_ptrs + second_dims, rotated_second, mask=inside & is_query)

    position = tl.load(positions_ptr + row)
    page = tl.load(block_tables_ptr + batch_slot * table_stride + position // PAGE_TOKENS).to(
        tl.int64
    )
    planes = tl.where(is_value, 2 * (heads - NUM_KV_HEADS) + 1, 2 * heads) - 2 * NUM_HEADS
    kv_ptrs = (
        kv_ptr + page * PAGE_STRIDE + (planes * PAGE_TOKENS + position % PAGE_TOKENS) * HEAD_DIM
    )
    stored_first = _keep_values_finite(rotated_first, first_values, is_value)
    stored_second = _keep_values_finite(rotated_second, second_values, is_value)
    tl.store(kv_ptrs + first_dims, stored_first, mask=inside & (heads >= NUM_HEADS))
    tl.store(kv_ptrs + second_dims, stored_second, mask=inside & (heads >= NUM_HEADS))


def rope_and_store(
    qkv: Tensor,
    delta: Tensor | None,
    norms: HeadNorms | None,
    cos_sin: Tensor,
    places: TokenPlaces,
    kv: PagedKV,
) -> Tensor:
    _, num_kv_heads, _, page_tokens, head_dim = kv.pages.shape
    all_heads, block_heads = qkv.shape[1] // head_dim, 16
    num_heads = all_heads - 2 * num_kv_heads
    queries = qkv.new_empty(len(qkv), num_heads, head_dim)
    _rope_and_store_kernel[len(qkv), triton.cdiv(all_heads, block_heads)](
        qkv,
        delta,
        norms.query_weight if norms else None,
        norms.key_weight if norms else None,
        cos_sin,
        places.batch_slots,
        places.positions,
        places.rope_rows,
        kv.block_tables,
        kv.pages,
        queries,
        kv.block_tables.stride(0),
        norms.eps if norms else 0.0,
        NORM_STRIDE=head_dim if norms and norms.query_weight.dim() == 2 else 0,
        PAGE_STRIDE=kv.pages.stride(0),
        PAGE_TOKENS=page_tokens,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        HALF=cos_sin.shape[1] // 2,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=triton.next_power_of_2(head_dim // 2),
    )
    return queries
