"""Flash attention over a paged KV cache. One kernel serves prefill and decode, in two shapes.

A program takes every query head that shares one KV head, so it reads each key once. It walks the
sequence's block table, keeping the running maximum and sum of an online softmax. Long work is
split by key among several programs (flash decoding), and the last to finish merges their sums.
Decodes with a common prefix are split likewise, and one program reads that for several of them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels import tiles as columns
from loramux_kernels.gpu.card import find_card
from loramux_kernels.gpu.common import (
    BATCH_SLOT,
    FIRST_POSITION,
    FIRST_ROW,
    NUM_ROWS,
    TILE_COLUMNS,
    prefilling_beside,
    tanh,
)
from loramux_kernels.gpu.fp8 import FP8_MAX, from_fp8, portable
from loramux_kernels.interface import AttentionTiles
from loramux_kernels.paging import PagedKV
from loramux_kernels.tiles import Tiles

FIRST_KEY = tl.constexpr(columns.FIRST_KEY)
END_KEY = tl.constexpr(columns.END_KEY)
FIRST_SPLIT = tl.constexpr(columns.FIRST_SPLIT)
NUM_SPLITS = tl.constexpr(columns.NUM_SPLITS)
ONLY_ROW = tl.constexpr(columns.ONLY_ROW)

# Finite, so that a query that has seen no key yet subtracts it from itself without a NaN.
LOWEST_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


class _AttentionSizes(NamedTuple):
    """The kernel takes these as one constant."""

    num_kv_heads: int
    group: int
    head_dim: int
    page_stride: int
    page_tokens: int
    is_fp8: bool
    window: int
    soft_cap: float


class _Shape(NamedTuple):
    keys: int
    num_warps: int
    num_stages: int


# Tuned on an H100 at an 8B Llama's shape. Blocks of 64 keys beat 128 by 0.35 ms in a decode step of
# 256 sequences. Five stages beat three by 5 ms in a prefill of 2,048 tokens after 8,000 cached.
_DECODE = _Shape(keys=64, num_warps=4, num_stages=2)
_PREFILL = _Shape(keys=64, num_warps=8, num_stages=5)
_PREFILL_ON_SMALL_CARDS = _Shape(keys=64, num_warps=8, num_stages=2)
# Wide heads have 64 queries in a tile. For heads of 256, this took two thirds of `_PREFILL`'s time.
_WIDE_PREFILL = _Shape(keys=64, num_warps=4, num_stages=3)
_PREFILL_QUERIES = 128
_PREFILL_SHARED_BYTES = 132 * 1024


def prefill_tile_rows(queries_per_kv_head: int, head_dim: int, dtype: torch.dtype) -> int:
    # A program's queries and running sums take as much room for wider heads as for heads of 128.
    widening = triton.next_power_of_2(head_dim) * dtype.itemsize // 256 if head_dim > 128 else 1
    return max(_PREFILL_QUERIES // widening // queries_per_kv_head, 1)


def _prefill_shape(device: torch.device, block_dim: int) -> _Shape:
    card = find_card(device)
    is_small = card is not None and card.shared_bytes < _PREFILL_SHARED_BYTES
    if is_small:
        return _PREFILL_ON_SMALL_CARDS
    return _WIDE_PREFILL if block_dim == 256 else _PREFILL


@triton.jit
def _add_sinks(
    row_sum: tl.tensor, row_max: tl.tensor, sinks_ptr: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """The softmax's denominator."""
    if sinks_ptr is not None:
        row_sum += tl.exp2(tl.load(sinks_ptr + heads) * LOG2_E - row_max)
    return row_sum


@triton.jit
def _merge_splits(
    splits_ptr: tl.tensor,
    num_splits: tl.tensor,
    stored: tl.tensor,
    SPLIT_STRIDE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Combine, in order, the running sums that the splits of one sequence left in memory."""
    query_ptrs = splits_ptr + tl.arange(0, BLOCK_QUERIES) * (BLOCK_DIM + 16)
    row_max = tl.full((BLOCK_QUERIES,), LOWEST_SCORE, tl.float32)
    row_sum = tl.zeros((BLOCK_QUERIES,), tl.float32)
    total = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    for split in range(num_splits):
        # ".cg" reads past this multiprocessor's cache, which knows nothing of the others' writes.
        ptrs = query_ptrs + split * SPLIT_STRIDE
        total_ptrs = ptrs[:, None] + tl.arange(0, BLOCK_DIM)[None, :]
        split_total = tl.load(total_ptrs, mask=stored[:, None], other=0.0, cache_modifier=".cg")
        split_row_max = tl.load(ptrs + BLOCK_DIM, mask=stored, other=0.0, cache_modifier=".cg")
        split_row_sum = tl.load(ptrs + BLOCK_DIM + 1, mask=stored, other=1.0, cache_modifier=".cg")
        new_row_max = tl.maximum(row_max, split_row_max)
        kept, added = tl.exp2(row_max - new_row_max), tl.exp2(split_row_max - new_row_max)
        row_sum = row_sum * kept + split_row_sum * added
        total = total * kept[:, None] + split_total * added[:, None]
        row_max = new_row_max
    return total, row_sum, row_max


@triton.jit
def _attend_to_block(
    sums: tl.tuple,
    q: tl.tensor,
    positions: tl.tensor,
    cache: tl.tuple,
    keys: tl.tensor,
    held: tl.tensor,
    scale_log2: tl.tensor,
    Z: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add `keys` to the running sums. Without `held`, they all exist and every query sees them."""
    total, row_sum, row_max = sums
    head_ptr, scales_ptr, table_ptr = cache
    dims = tl.arange(0, q.shape[1])[None, :]
    exists = tl.full(keys.shape, True, tl.int1) if held is None else held
    key_mask = exists[:, None] & (dims < Z.head_dim)
    pages = tl.load(table_ptr + keys // Z.page_tokens, mask=exists, other=0).to(tl.int64)
    key_starts = pages * Z.page_stride + keys % Z.page_tokens * Z.head_dim
    key_ptrs = head_ptr + key_starts[:, None] + dims
    k = tl.load(key_ptrs, mask=key_mask, other=0.0)
    v = tl.load(key_ptrs + Z.page_tokens * Z.head_dim, mask=key_mask, other=0.0)
    if Z.is_fp8:  # the products run on the codes, and scales apply to the scores and the weights
        k, v = from_fp8(k).to(q.dtype), from_fp8(v).to(q.dtype)
        scale_ptrs = scales_ptr + pages * (Z.page_stride // 4) + keys % Z.page_tokens
        key_scales = tl.load(scale_ptrs, mask=exists, other=0.0)
        value_scales = tl.load(scale_ptrs + Z.page_tokens, mask=exists, other=0.0) * FP8_MAX

    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if Z.is_fp8:
        scores *= key_scales[None, :]
    if Z.soft_cap != 0:
        cap = Z.soft_cap * LOG2_E / scale_log2
        scores = cap * tanh(scores * (1 / cap))
    if held is not None:
        visible = held[None, :] & (keys[None, :] <= positions)
        if Z.window:
            visible &= keys[None, :] > positions - Z.window
        scores = tl.where(visible, scores, float("-inf"))
    new_row_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale_log2)
    weights = tl.exp2(scores * scale_log2 - new_row_max[:, None])
    kept = tl.exp2(row_max - new_row_max)
    row_sum = row_sum * kept + tl.sum(weights, axis=1)
    if Z.is_fp8:
        weights *= value_scales[None, :]
    total = tl.dot(weights.to(v.dtype), v, total * kept[:, None], input_precision="ieee")
    return total, row_sum, new_row_max


@triton.jit(do_not_specialize=["table_stride"])
def _attention_kernel(
    queries_ptr: tl.tensor,
    out_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    table_stride: tl.tensor,
    scale_log2: tl.tensor,
    sinks_ptr: tl.tensor,
    Z: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
) -> None:
    """One program: one KV head of some tiles. Query i is head i % group of token i // group."""
    kv_head = tl.program_id(0)
    queries, block = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_KEYS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    head_ptr = kv_ptr + kv_head * 2 * Z.page_tokens * Z.head_dim
    scales_ptr = kv_scales_ptr + kv_head * 2 * Z.page_tokens if Z.is_fp8 else head_ptr

    for tile in range(tl.program_id(1), tl.load(count_ptr), tl.num_programs(1)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        table_ptr = block_tables_ptr + tl.load(tile_ptr + BATCH_SLOT).to(tl.int64) * table_stride
        first_position = tl.load(tile_ptr + FIRST_POSITION)
        first_key, end_key = tl.load(tile_ptr + FIRST_KEY), tl.load(tile_ptr + END_KEY)
        if Z.window:
            first_key = tl.maximum(first_key, first_position + 1 - Z.window)
        positions = (first_position + queries // Z.group)[:, None]
        rows = tl.load(tile_ptr + FIRST_ROW).to(tl.int64) + queries // Z.group
        in_tile = queries // Z.group < tl.load(tile_ptr + NUM_ROWS)
        heads = (rows * Z.num_kv_heads + kv_head) * Z.group + queries % Z.group
        offsets, inside = heads[:, None] * Z.head_dim + dims, in_tile[:, None] & (dims < Z.head_dim)
        q = tl.load(queries_ptr + offsets, mask=inside, other=0.0)
        if Z.is_fp8 and dtype != tl.float32:
            q = q.to(tl.float16)  # the type to which FP8 converts cheaply

        cache = head_ptr, scales_ptr, table_ptr
        sums = (
            tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32),
            tl.zeros((BLOCK_QUERIES,), tl.float32),
            tl.full((BLOCK_QUERIES,), LOWEST_SCORE, tl.float32),
        )
        # Blocks start at whole multiples, so a query meets its keys alike in any tile.
        first_block = first_key // BLOCK_KEYS
        if SKIPS_MASKS:
            num_seen_by_all = tl.minimum(first_position + 1, end_key) // BLOCK_KEYS
            for index in range(first_block, num_seen_by_all):
                keys = index * BLOCK_KEYS + block
                sums = _attend_to_block(sums, q, positions, cache, keys, None, scale_log2, Z)
            first_block = tl.maximum(first_block, num_seen_by_all)
        for index in range(first_block, tl.cdiv(end_key, BLOCK_KEYS)):
            keys = index * BLOCK_KEYS + block
            held = (keys >= first_key) & (keys < end_key) if Z.window else keys < end_key
            sums = _attend_to_block(sums, q, positions, cache, keys, held, scale_log2, Z)

        total, row_sum, row_max = sums
        if Z.is_fp8:
            total /= FP8_MAX  # which kept the weights from underflowing float16
        num_splits = tl.load(tile_ptr + NUM_SPLITS)
        own_heads = kv_head * Z.group + queries % Z.group
        if num_splits == 1:
            denominator = _add_sinks(row_sum, row_max, sinks_ptr, own_heads)
            tl.store(out_ptr + offsets, (total / denominator[:, None]).to(dtype), mask=inside)
        else:
            # Each split leaves its sums, and the last to arrive merges them, which saves a launch.
            HEAD_STRIDE: tl.constexpr = BLOCK_QUERIES * (BLOCK_DIM + 16)
            query_ptrs = splits_ptr + (tile * Z.num_kv_heads + kv_head) * HEAD_STRIDE
            query_ptrs += queries * (BLOCK_DIM + 16)
            only_row = tl.load(tile_ptr + ONLY_ROW)
            counts = (only_row == 0) | (only_row == queries // Z.group + 1)
            total = tl.where(counts[:, None], total, 0.0)
            tl.store(query_ptrs[:, None] + dims, total, mask=in_tile[:, None])
            tl.store(query_ptrs + BLOCK_DIM, tl.where(counts, row_max, LOWEST_SCORE), mask=in_tile)
            tl.store(query_ptrs + BLOCK_DIM + 1, tl.where(counts, row_sum, 0.0), mask=in_tile)
            tl.debug_barrier()
            first_split = tl.load(tile_ptr + FIRST_SPLIT) * Z.num_kv_heads + kv_head
            if tl.atomic_add(arrivals_ptr + first_split, 1, sem="acq_rel") == num_splits - 1:
                tl.store(arrivals_ptr + first_split, 0)
                merged, merged_row_sum, merged_row_max = _merge_splits(
                    splits_ptr + first_split * HEAD_STRIDE,
                    num_splits,
                    in_tile,
                    Z.num_kv_heads * HEAD_STRIDE,
                    BLOCK_QUERIES,
                    BLOCK_DIM,
                )
                merged_row_sum = _add_sinks(merged_row_sum, merged_row_max, sinks_ptr, own_heads)
                attended = merged / merged_row_sum[:, None]
                tl.store(out_ptr + offsets, attended.to(dtype), mask=inside)


def attention(
    queries: Tensor,
    kv: PagedKV,
    tiles: AttentionTiles,
    scale: float,
    window: int,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    _, num_kv_heads, _, page_tokens, head_dim = kv.pages.shape
    group, is_fp8 = queries.shape[1] // num_kv_heads, kv.scales is not None
    paging = kv.pages.stride(0), page_tokens, is_fp8
    sizes = _AttentionSizes(num_kv_heads, group, head_dim, *paging, window, float(soft_cap))
    block_dim = max(triton.next_power_of_2(head_dim), 16)
    # Wider or larger elements than the shapes were tuned for would overflow shared memory.
    shrinkage = max(block_dim * queries.element_size() // 256, 1)
    out = torch.empty_like(queries)

    def launch(work: Tiles, arrivals: Tensor) -> None:
        is_tall = work.max_rows > tiles.decode.max_rows
        shape = _prefill_shape(queries.device, block_dim) if is_tall else _DECODE
        num_queries = max(int(triton.next_power_of_2(work.max_rows * group)), 16)
        # For each split and query: the weighted values, then `row_max` and `row_sum`.
        splits_shape = (*arrivals.shape, num_queries, block_dim + 16)
        _attention_kernel[num_kv_heads, work.num_programs](
            queries,
            out,
            portable(kv.pages),
            kv.scales,
            kv.block_tables,
            work.table,
            work.count,
            queries.new_empty(splits_shape, dtype=torch.float32),
            arrivals,
            kv.block_tables.stride(0),
            scale * math.log2(math.e),
            sinks,
            sizes,
            BLOCK_QUERIES=num_queries,
            BLOCK_KEYS=16 if queries.dtype == torch.float32 else max(shape.keys // shrinkage, 16),
            BLOCK_DIM=block_dim,
            SKIPS_MASKS=is_tall and not window,
            num_warps=shape.num_warps,
            num_stages=shape.num_stages,
        )

    with prefilling_beside(tiles, lambda work: launch(work, tiles.arrivals[1])):
        launch(tiles.decode, tiles.arrivals[0])
    return out
