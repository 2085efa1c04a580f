"""PyTorch references for the kernels that write and read paged KV."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from loramux_kernels.interface import AttentionTiles, HeadNorms, QkvLayout, TokenPlaces
from loramux_kernels.operands import Product, RmsNorm
from loramux_kernels.paging import PagedKV
from loramux_kernels.reference.elementwise import evaluate, rms, rms_norm, round_to_fp8
from loramux_kernels.tiles import BATCH_SLOT, FIRST_POSITION, FIRST_ROW, NUM_ROWS

_MAX_GATHERED_KEYS = 16384  # bounds the copy of KV that one batched product makes


def prefill_tile_rows(queries_per_kv_head: int, head_dim: int, dtype: torch.dtype) -> int:
    return 512


def rope_and_store(
    qkv: Product,
    norms: HeadNorms | None,
    cos_sin: Tensor,
    places: TokenPlaces,
    kv: PagedKV,
    layout: QkvLayout = QkvLayout.QKV,
) -> Tensor:
    _, num_kv_heads, _, page_tokens, head_dim = kv.pages.shape
    heads, dtype = evaluate(qkv).unflatten(1, (-1, head_dim)), qkv.base.dtype
    num_heads = layout.count_query_heads(heads.shape[1], num_kv_heads)
    step = 2 if layout is QkvLayout.GATED_QKV else 1
    queries, rest = heads[:, : step * num_heads : step], heads[:, step * num_heads :]
    keys, values = rest[:, :num_kv_heads], rest[:, -num_kv_heads:]
    if norms:
        queries = rms_norm(queries, RmsNorm(norms.query_weight, norms.eps, norms.offset))
        keys = rms_norm(keys, RmsNorm(norms.key_weight, norms.eps, norms.offset))
        values = rms(values, norms.eps) if norms.norms_values else values
    cos, sin = cos_sin[places.rope_rows, None].chunk(2, dim=2)

    def rotate(x: Tensor) -> Tensor:
        half = cos.shape[2]
        first, second, rest = x.split([half, half, head_dim - 2 * half], dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    if layout is QkvLayout.Q:
        return rotate(queries).to(dtype)
    real = places.batch_slots >= 0
    positions = places.positions[real]
    pages = kv.block_tables[places.batch_slots[real], positions // page_tokens]
    values = values.to(dtype)
    keys = rotate(keys).to(values.dtype).where(values.isfinite(), torch.nan)
    stored = torch.stack([keys, values.nan_to_num(0, 0, 0)], dim=2)[real]
    if kv.scales is not None:
        stored, scales = round_to_fp8(stored)
        kv.scales[pages, :, :, positions % page_tokens] = scales + 0 * scales  # inf becomes NaN
    kv.pages[pages, :, :, positions % page_tokens] = stored
    return rotate(queries).to(dtype)


def attention(
    queries: Tensor,
    kv: PagedKV,
    tiles: AttentionTiles,
    scale: float,
    window: int,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    memo, name = tiles.decode.memo, f"window {window} of {kv.block_tables.data_ptr()}"
    if name not in memo:
        memo[name] = [_lay_out(table, kv, window) for table in _batch_tiles(tiles)]
    # The pool from this layer's first key onward, as one vector for each head, token and kind.
    num_pages, head_dim = len(kv.pages), kv.pages.shape[4]
    page_vectors = kv.pages.stride(0) // head_dim
    num_vectors = (num_pages - 1) * page_vectors + kv.pages[0].numel() // head_dim
    vectors = kv.pages.as_strided((num_vectors, head_dim), (head_dim, 1))

    out = torch.empty_like(queries)
    for rows, places, visible in memo[name]:
        gathered = vectors.index_select(0, places.flatten()).view(*places.shape, head_dim)
        if kv.scales is not None:
            page, within = places // page_vectors, places % page_vectors
            gathered = gathered.float() * kv.scales.flatten(1)[page, within, None]
        keys, values = gathered.float().unbind(2)
        operands = queries[rows].float().transpose(1, 2), keys, values, visible
        if soft_cap or sinks is not None:
            attended = _attend_by_hand(*operands, scale, soft_cap, sinks)
        else:
            attended = _attend(*operands, scale)
        out[rows] = attended.transpose(1, 2).to(out.dtype)
    return out


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Tensor:
    """All are [tiles, heads, tokens, head_dim], but `visible` is [tiles, 1, queries, keys]."""
    attend = partial(functional.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    if math.isfinite(keys.sum()):
        return attend(queries, keys, values, visible)
    # torch adds its mask to the scores, so a NaN key would reach the queries that cannot see it.
    is_bad = ~keys.isfinite().all(3).repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
    sees_bad = (visible & is_bad[:, :, None]).any(3, keepdim=True)
    return attend(queries, keys.nan_to_num(0, 0, 0), values, visible).masked_fill(
        sees_bad, torch.nan
    )


def _attend_by_hand(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    soft_cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """The same, with what torch's own attention lacks."""
    by_kv_head = (keys.shape[1], -1)
    scores = (queries.unflatten(1, by_kv_head) @ keys[:, :, None].mT).flatten(1, 2) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores = scores.masked_fill_(~visible, -torch.inf)
    log_sums = scores.logsumexp(3, keepdim=True)
    if sinks is not None:
        log_sums = log_sums.logaddexp(sinks[:, None, None])
    weights = (scores - log_sums).exp_()
    return torch.matmul(weights.unflatten(1, by_kv_head), values[:, :, None]).flatten(1, 2)


def _batch_tiles(tiles: AttentionTiles) -> Iterator[Tensor]:
    """Tiles of one height that run as a padded batch: many decodes, or one prefill."""
    table = tiles.decode.used()
    table = table[table[:, FIRST_POSITION].argsort(descending=True, stable=True)]
    for height in table[:, NUM_ROWS].unique():
        decodes = table[table[:, NUM_ROWS] == height]
        while len(decodes):
            batch_size = max(_MAX_GATHERED_KEYS // (int(decodes[0, FIRST_POSITION]) + 1), 1)
            yield decodes[:batch_size]
            decodes = decodes[batch_size:]
    if tiles.prefill:
        yield from tiles.prefill.used()[:, None]


def _lay_out(table: Tensor, kv: PagedKV, window: int) -> tuple[Tensor, Tensor, Tensor]:
    """The queries' rows, the places of the vectors [tiles, kv heads, 2, keys], and the mask."""
    _, num_kv_heads, _, page_tokens, head_dim = kv.pages.shape
    offsets = torch.arange(int(table[0, NUM_ROWS]), device=table.device)
    positions = table[:, FIRST_POSITION, None] + offsets
    first_keys = torch.zeros_like(positions[:, :1])
    if window:  # the pages before these may belong to someone else by now
        first_keys = (positions[:, :1] + 1 - window).clamp(min=0)
    num_keys = int((positions - first_keys).max()) + 1
    key_positions = first_keys + torch.arange(num_keys, device=table.device)
    # Padding repeats a sequence's last key, since a mask alone would not silence a stale NaN.
    held = key_positions.minimum(positions[:, -1:])
    pages = kv.block_tables[table[:, BATCH_SLOT, None], held // page_tokens].long()
    tokens = pages * (kv.pages.stride(0) // head_dim) + held % page_tokens
    planes = torch.arange(2 * num_kv_heads, device=table.device).view(-1, 2, 1) * page_tokens
    distances = positions[:, None, :, None] - key_positions[:, None, None]
    visible = (distances >= 0) & (distances < (window or num_keys))
    return table[:, FIRST_ROW, None] + offsets, tokens[:, None, None] + planes, visible
