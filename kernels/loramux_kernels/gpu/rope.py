"""RoPE fused with the KV cache's write: from the QKV product to queries and pages in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.common import count_splits, load_product
from loramux_kernels.gpu.fp8 import fp8_scale, portable, to_fp8
from loramux_kernels.interface import HeadNorms, QkvLayout, TokenPlaces
from loramux_kernels.operands import Product
from loramux_kernels.paging import PagedKV


@triton.jit
def _norm_weights(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    is_query: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    query_weight = tl.load(query_ptr + offsets, mask=mask, other=0.0)
    key_weight = tl.load(key_ptr + offsets, mask=mask, other=0.0)
    weights = tl.where(is_query, query_weight, key_weight).to(tl.float32)
    return weights + OFFSET if OFFSET != 0 else weights


@triton.jit
def _keep_values_finite(
    heads: tl.tensor, paired_values: tl.tensor, is_value: tl.tensor
) -> tl.tensor:
    """Move the fault of a value that is not finite to its key. `heads` holds keys and values."""
    is_sound = tl.abs(paired_values.to(heads.dtype)) < float("inf")
    kept = tl.where(is_value & ~(tl.abs(heads) < float("inf")), 0.0, heads)
    return tl.where(is_sound, kept, float("nan")).to(heads.dtype)


@triton.jit
def _round_heads_to_fp8(
    first: tl.tensor, second: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The codes of both halves, and a scale for each head: NaN if the head is not finite."""
    largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), axis=1, keep_dims=True)
    scales = fp8_scale(largest) + tl.sum(0 * first + 0 * second, axis=1, keep_dims=True)
    return to_fp8(first * (1 / scales), dtype), to_fp8(second * (1 / scales), dtype), scales


@triton.jit(do_not_specialize=["table_stride"])
def _rope_and_store_kernel(
    qkv: tl.tuple,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    batch_slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rope_rows_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    table_stride: tl.tensor,
    eps: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_GATES: tl.constexpr,
    KEYS_ARE_VALUES: tl.constexpr,
    NORM_STRIDE: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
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

    starts = heads * HEAD_DIM
    if HAS_GATES:
        starts += tl.minimum(heads, NUM_HEADS) * HEAD_DIM
    if KEYS_ARE_VALUES:
        starts = tl.where(is_value, starts - NUM_KV_HEADS * HEAD_DIM, starts)
    first = load_product(qkv, row, starts + first_dims, inside, WIDTH, NUM_SPLITS)
    second = load_product(qkv, row, starts + second_dims, inside, WIDTH, NUM_SPLITS)
    value_starts = starts if KEYS_ARE_VALUES else starts + NUM_KV_HEADS * HEAD_DIM
    is_key = ~is_query & ~is_value & in_head
    first_values = load_product(qkv, row, value_starts + first_dims, is_key, WIDTH, NUM_SPLITS)
    second_values = load_product(qkv, row, value_starts + second_dims, is_key, WIDTH, NUM_SPLITS)
    if query_norm_ptr is not None:
        squares = tl.sum(first * first + second * second, axis=1, keep_dims=True)
        inverse_rms = tl.rsqrt(squares / HEAD_DIM + eps)
        query_norm_ptr += row * NORM_STRIDE
        key_norm_ptr += row * NORM_STRIDE
        weights = _norm_weights(
            query_norm_ptr, key_norm_ptr, first_dims, in_head, is_query, NORM_OFFSET
        )
        as_value = first * inverse_rms if NORMS_VALUES else first
        first = tl.where(is_value, as_value, first * inverse_rms * weights)
        weights = _norm_weights(
            query_norm_ptr, key_norm_ptr, second_dims, in_head, is_query, NORM_OFFSET
        )
        as_value = second * inverse_rms if NORMS_VALUES else second
        second = tl.where(is_value, as_value, second * inverse_rms * weights)

    cos_ptrs = cos_sin_ptr + tl.load(rope_rows_ptr + row) * 2 * HALF + pairs
    cos = tl.load(cos_ptrs, mask=pairs < HALF, other=1.0)
    sin = tl.load(cos_ptrs + HALF, mask=pairs < HALF, other=0.0)
    dtype = queries_ptr.dtype.element_ty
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
    vectors = planes * PAGE_TOKENS + position % PAGE_TOKENS
    stored_first = _keep_values_finite(rotated_first, first_values, is_value)
    stored_second = _keep_values_finite(rotated_second, second_values, is_value)
    if kv_scales_ptr is not None:
        stored_first, stored_second, scales = _round_heads_to_fp8(
            stored_first.to(tl.float32), stored_second.to(tl.float32), kv_ptr.dtype.element_ty
        )
        scale_ptrs = kv_scales_ptr + page * (PAGE_STRIDE // 4) + vectors
        tl.store(scale_ptrs, scales, mask=(heads >= NUM_HEADS) & (heads < ALL_HEADS))
    kv_ptrs = kv_ptr + page * PAGE_STRIDE + vectors * HEAD_DIM
    tl.store(kv_ptrs + first_dims, stored_first, mask=inside & (heads >= NUM_HEADS))
    tl.store(kv_ptrs + second_dims, stored_second, mask=inside & (heads >= NUM_HEADS))


def rope_and_store(
    qkv: Product,
    norms: HeadNorms | None,
    cos_sin: Tensor,
    places: TokenPlaces,
    kv: PagedKV,
    layout: QkvLayout = QkvLayout.QKV,
) -> Tensor:
    _, num_kv_heads, _, page_tokens, head_dim = kv.pages.shape
    width = qkv.base.shape[-1]
    num_heads = layout.count_query_heads(width // head_dim, num_kv_heads)
    num_kv_heads = 0 if layout is QkvLayout.Q else num_kv_heads
    all_heads, block_heads = num_heads + 2 * num_kv_heads, 16 if head_dim <= 128 else 4
    queries = qkv.base.new_empty(len(qkv.base), num_heads, head_dim)
    _rope_and_store_kernel[len(queries), triton.cdiv(all_heads, block_heads)](
        tuple(qkv),
        norms.query_weight if norms else None,
        norms.key_weight if norms else None,
        cos_sin,
        places.batch_slots,
        places.positions,
        places.rope_rows,
        kv.block_tables,
        portable(kv.pages),
        kv.scales,
        queries,
        kv.block_tables.stride(0),
        norms.eps if norms else 0.0,
        NUM_SPLITS=count_splits(qkv),
        WIDTH=width,
        HAS_GATES=layout is QkvLayout.GATED_QKV,
        KEYS_ARE_VALUES=layout is QkvLayout.QK,
        NORM_OFFSET=norms.offset if norms else 0.0,
        NORMS_VALUES=norms is not None and norms.norms_values,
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
