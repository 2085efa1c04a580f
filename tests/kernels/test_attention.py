"""Paged attention against a dense softmax in float64, and the KV write against its reference."""

import math

import numpy as np
import pytest
import torch

from loramux_kernels import attention_lists, reference, tiles
from loramux_kernels.interface import AttentionTiles, HeadNorms, QkvLayout, TokenPlaces
from loramux_kernels.operands import FP8, Product
from loramux_kernels.paging import PagedKV
from loramux_kernels.tiles import Tiles
from tests.kernels.fixtures import DEVICE, assert_close, each_backend, each_dtype, gpu, ints, randn

PAGE_TOKENS, SCALE = 16, 0.2
# (cached tokens, new tokens) for each sequence. The long decode is cut into parts.
MIXED = [(0, 1), (0, 37), (21, 50), (700, 1), (15, 1), (16, 1), (32, 2)]


def empty_kv(lengths, num_kv_heads, head_dim, dtype, first_page=0):
    max_pages = -(-max(lengths) // PAGE_TOKENS)
    num_pages = len(lengths) * max_pages
    block_tables = first_page + torch.randperm(num_pages, device=DEVICE).view(-1, max_pages)
    shape = (num_kv_heads, 2, PAGE_TOKENS, head_dim)
    if dtype == FP8:
        pool = torch.full((num_pages, 2 * math.prod(shape)), 0xFF, dtype=torch.uint8, device=DEVICE)
        codes, scales = pool.chunk(2, dim=1)
        scales = scales.view(torch.float32)[:, : math.prod(shape[:3])].unflatten(1, shape[:3])
        return PagedKV(codes.view(FP8).unflatten(1, shape), block_tables.int(), scales)
    pool = torch.empty(first_page + num_pages, 2, *shape, dtype=dtype, device=DEVICE)
    pool[first_page:] = torch.nan
    return PagedKV(pool[:, 1], block_tables.int())


def dense_attention(queries, keys, values, window, soft_cap=0.0, sinks=None):
    group = queries.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group, 1) for x in (keys, values))
    positions = torch.arange(len(keys), device=DEVICE)
    distances = positions[-len(queries) :, None] - positions
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * SCALE
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores[:, (distances < 0) | (distances >= (window or len(keys)))] = -torch.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(keys)], values)


def check_attention(
    kernels,
    chunks,
    dtype,
    heads=(4, 2, 32),
    window=0,
    first_page=0,
    kv_dtype=None,
    decodes_up_to=1,
    common=(),
    **options,
):
    num_heads, num_kv_heads, head_dim = heads
    cached, lengths = np.array(chunks, np.int32).T
    kv = empty_kv(
        (cached + lengths).tolist(), num_kv_heads, head_dim, kv_dtype or dtype, first_page
    )
    queries = randn(int(lengths.sum()), num_heads, head_dim, dtype=dtype)
    expected, stored, common_keys = [], None, np.zeros(len(queries), np.int32)
    common_keys[: len(common)] = common  # of decodes, which come first
    for batch_slot, own_queries in enumerate(queries.split(lengths.tolist())):
        positions = torch.arange(sum(chunks[batch_slot]), device=DEVICE)
        earlier, stored = stored, randn(len(positions), num_kv_heads, 2, head_dim, dtype=dtype)
        if num_common := int(common_keys[batch_slot]):
            stored[:num_common], shared = earlier[:num_common], slice(num_common // PAGE_TOKENS)
            kv.block_tables[batch_slot, shared] = kv.block_tables[batch_slot - 1, shared]
        pages = kv.block_tables[batch_slot, positions // PAGE_TOKENS].long()
        place = pages, slice(None), slice(None), positions % PAGE_TOKENS
        if kv_dtype == FP8:
            kv.pages[place] = codes = (100 * stored.float()).clamp(-448, 448).to(FP8)
            kv.scales[place] = scales = randn(*stored.shape[:3]).exp() / 300
            stored = codes.double() * scales[..., None]
        else:
            kv.pages[place] = stored
        expected.append(dense_attention(own_queries, *stored.unbind(2), window, **options))
        if window:  # as when the pages behind it have been given away
            num_behind = max(chunks[batch_slot][0] + 1 - window, 0) // PAGE_TOKENS
            kv.pages[kv.block_tables[batch_slot, :num_behind].long()] = torch.nan

    first_rows, batch_slots, one = (
        np.cumsum(lengths) - lengths,
        np.arange(len(chunks)),
        lengths <= decodes_up_to,
    )
    height = kernels.prefill_tile_rows(num_heads // num_kv_heads, head_dim, dtype)
    rows = attention_lists.decode_tile_rows(num_heads // num_kv_heads)
    lists, arrivals = [], []
    for is_prefill, chosen, max_rows in ((False, one, rows), (True, ~one, height)):
        runs = (column[chosen] for column in (first_rows, lengths, batch_slots, cached))
        table = attention_lists.whole_tiles(*runs, max_rows)
        if kernels.SPLITS_KEYS:
            table = attention_lists.share_prefixes(table, common_keys, max_rows)
            extra = attention_lists.max_extra_tiles(num_kv_heads, is_prefill)
            table = attention_lists.split_by_key(table, extra, is_prefill)
        lists.append(Tiles.of(table, max_rows, DEVICE))
        arrivals.append(torch.zeros(len(table) + 1, num_kv_heads, dtype=torch.int32, device=DEVICE))
    made = torch.cat([each.table for each in lists])
    assert (made[:, tiles.NUM_SPLITS] > 1).any() == kernels.SPLITS_KEYS
    assert made[:, tiles.ONLY_ROW].any() == common_keys.any()
    work = AttentionTiles(*lists, tuple(arrivals))

    def run():
        return kernels.attention(queries, kv, work, SCALE, window, **options)

    assert_close(run(), torch.cat(expected))
    assert not torch.cat(arrivals).any()
    return run


@each_backend
@each_dtype
@pytest.mark.parametrize("window", [0, 12])
def test_prefill_and_decode_see_their_own_keys_only(kernels, dtype, window):
    check_attention(kernels, MIXED, dtype, window=window)


@each_backend
@pytest.mark.parametrize("window", [0, 12])
def test_a_decode_attends_with_its_drafts_across_splits(kernels, window):
    chunks = [(254, 5), (3, 1), (30, 11), (0, 20)]
    check_attention(kernels, chunks, torch.float32, window=window, decodes_up_to=11)


@each_backend
@pytest.mark.parametrize("window", [0, 12])
def test_a_short_chunk_after_a_long_prefix_is_split_by_key(kernels, window):
    check_attention(kernels, [(760, 20), (3, 1), (130, 9)], torch.float16, window=window)


def test_decodes_read_a_common_prefix_together():
    """A chain that is longer than a tile, one that is linked to it by less, and a row alone."""
    common = [0, 336, 336, 336, 336, 256, 400, 0]
    chunks = [(length, 1) for length in (336, 340, 700, 350, 341, 400, 420, 20)]
    check_attention(
        gpu, [*chunks, (0, 3)], torch.float32, (4, 1, 16), common=common, sinks=randn(4)
    )


@each_backend
@pytest.mark.parametrize("window", [0, 12])
def test_scores_may_be_capped_and_a_sink_counts_once_among_splits(kernels, window):
    check_attention(kernels, MIXED, torch.float32, window=window, soft_cap=1.5, sinks=4 + randn(4))


@each_backend
@each_dtype
def test_fp8_keys_and_values_count_with_their_own_scales(kernels, dtype):
    check_attention(kernels, MIXED, dtype, kv_dtype=FP8)


@each_backend
def test_fp8_pages_hold_large_and_small_heads_alike(kernels):
    sizes = torch.tensor([1, 1, 3000, 1e-4], device=DEVICE).repeat_interleave(32)
    qkv, positions = Product(randn(6, 4 * 32) * sizes), ints(list(range(6)))
    places, cos_sin = TokenPlaces(ints([0] * 6), positions, positions), randn(6, 32)
    exact, rounded = (empty_kv([6], 1, 32, dtype) for dtype in (torch.float32, FP8))
    for kv in (exact, rounded):
        kernels.rope_and_store(qkv, None, cos_sin, places, kv)
    stored, expected = rounded.pages.float() * rounded.scales[..., None], exact.pages[..., :6, :]
    least_step = expected.abs().amax(-1, keepdim=True) / 448 * 2**-9
    assert ((stored[..., :6, :] - expected).abs() <= expected.abs() / 16 + least_step).all()
    assert stored[..., 6:, :].isnan().all()


@each_backend
@pytest.mark.parametrize("heads", [(3, 1, 24), (2, 2, 16)], ids=str)
def test_groups_and_head_sizes_need_not_be_powers_of_two(kernels, heads):
    check_attention(kernels, MIXED, torch.float16, heads)


@pytest.mark.gpu
def test_long_contexts_at_full_size_give_the_same_bits_every_time():
    chunks = [(16000, 1), (15000, 40), (3000, 600), *((length, 1) for length in range(5, 2000, 97))]
    run = check_attention(gpu, chunks, torch.bfloat16, heads=(32, 8, 128))
    first = run()
    assert all(torch.equal(run(), first) for _ in range(200))


@pytest.mark.gpu
def test_kv_beyond_32_bit_offsets():
    check_attention(gpu, MIXED, torch.bfloat16, first_page=2**31 // 4096 + 1)


@each_dtype
@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "norm_shape", "has_delta"),
    [(32, 32, None, False), (32, 32, (32,), True), (24, 12, (5, 24), True)],
)
def test_rope_and_store_matches_its_reference(dtype, head_dim, rotary_dim, norm_shape, has_delta):
    num_heads, num_kv_heads = 12, 3
    qkv = randn(5, (num_heads + 2 * num_kv_heads) * head_dim, dtype=dtype)
    qkv = Product(qkv, torch.randn_like(qkv) if has_delta else None)
    norms = norm_shape and HeadNorms(*randn(2, *norm_shape, dtype=dtype), 1e-5)
    places = TokenPlaces(
        ints([0, 0, 2, 1, -1]), ints([15, 16, 0, 39, 0]), ints([15, 16, 40, 39, 0])
    )
    cos_sin = randn(80, rotary_dim)
    ours = empty_kv([40] * 3, num_kv_heads, head_dim, dtype)
    theirs = PagedKV(ours.pages.clone(), ours.block_tables)

    queries = gpu.rope_and_store(qkv, norms, cos_sin, places, ours)
    assert_close(queries[:4], reference.rope_and_store(qkv, norms, cos_sin, places, theirs)[:4])
    assert torch.equal(ours.pages.isnan(), theirs.pages.isnan())
    assert ours.pages.isfinite().sum() == 4 * num_kv_heads * 2 * head_dim
    assert_close(ours.pages.nan_to_num(), theirs.pages.nan_to_num())


@each_backend
@pytest.mark.parametrize("layout", QkvLayout, ids=lambda layout: layout.name)
def test_each_layout_of_the_product_stores_what_it_stands_for(kernels, layout):
    queries, gates, keys, values = randn(5, 6, 32), randn(5, 6, 32), *randn(2, 5, 2, 32)
    values = keys if layout is QkvLayout.QK else values
    heads = {
        QkvLayout.QKV: [queries, keys, values],
        QkvLayout.GATED_QKV: [torch.stack([queries, gates], dim=2).flatten(1, 2), keys, values],
        QkvLayout.QK: [queries, keys],
        QkvLayout.Q: [queries],
    }[layout]
    positions, weights, cos_sin = ints(list(range(5))), randn(2, 32), randn(5, 32)
    places = TokenPlaces(ints([0] * 5), positions, positions)
    ours, plain = empty_kv([5], 2, 32, torch.float32), empty_kv([5], 2, 32, torch.float32)

    norms = HeadNorms(*weights, 0.1, offset=1.0, norms_values=True)
    qkv = Product(torch.cat(heads, dim=1).flatten(1))
    rotated = kernels.rope_and_store(qkv, norms, cos_sin, places, ours, layout)
    normed = torch.nn.functional.rms_norm(values, (32,), eps=0.1)
    qkv, norms = (
        Product(torch.cat([queries, keys, normed], 1).flatten(1)),
        HeadNorms(*weights + 1, 0.1),
    )
    assert_close(rotated, reference.rope_and_store(qkv, norms, cos_sin, places, plain))
    if layout is QkvLayout.Q:
        assert ours.pages.isnan().all()
    else:
        assert_close(ours.pages[..., :5, :], plain.pages[..., :5, :])


@each_backend
@each_dtype
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("kv_dtype", [None, FP8], ids=str)
def test_a_value_that_is_not_finite_spoils_only_the_queries_that_see_it(
    kernels, dtype, fault, kv_dtype
):
    qkv, positions = randn(6, 4 * 32, dtype=dtype), ints(list(range(6)))
    places, cos_sin = TokenPlaces(ints([0] * 6), positions, positions), randn(6, 32)
    table = attention_lists.whole_tiles(*np.array([[0], [6], [0], [0]], np.int32), 8)
    work = AttentionTiles(
        Tiles.of(table[:0], 1, DEVICE), Tiles.of(table, 8, DEVICE), (ints([[0]]), ints([[0]]))
    )

    def run():
        kv = empty_kv([6], 1, 32, kv_dtype or dtype)
        queries = kernels.rope_and_store(Product(qkv), None, cos_sin, places, kv)
        return kernels.attention(queries, kv, work, SCALE, 0)

    sound = run()
    qkv[4, -3] = fault
    spoiled = run()
    assert torch.equal(spoiled[:4], sound[:4])
    assert spoiled[4:].isnan().all()
