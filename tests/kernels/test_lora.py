"""Shrink and expand, in Triton and as references, against a loop in float64."""

import pytest
import torch

from loramux_kernels import reference
from loramux_kernels.operands import FP8_HEADROOM, SILU, Product
from loramux_kernels.tiles import (
    END,
    EXPERT,
    FIRST_ROW,
    NO_EXPERT,
    NUM_ROWS,
    SLOT,
    START,
    LoraTiles,
)
from tests.kernels.fixtures import (
    DEVICE,
    assert_close,
    each_backend,
    each_dtype,
    gpu,
    ints,
    lora_work,
    page_adapters,
    randn,
)

INPUTS, WIDTHS, ENTRY = 200, (72, 24, 40), 3
# (rows, the rank of each slice) for each adapter; the first line is the base model's.
MIXES = {
    "all different": [(1, (0, 0, 0)), *((1, (r, r, r)) for r in (1, 3, 8, 16, 17, 40))],
    "identical": [(0, (0, 0, 0)), (35, (16, 16, 16))],
    "skewed": [(2, (0, 0, 0)), (40, (4, 0, 24)), (1, (0, 7, 0)), (0, (8, 8, 8)), (1, (2, 2, 2))],
    "base only": [(3, (0, 0, 0)), (0, (8, 8, 8))],
}


def random_factors(ranks, dtype, inputs=INPUTS, widths=WIDTHS, entry=ENTRY):
    factors = {}
    for index, (rank, width) in enumerate(zip(ranks, widths, strict=True)):
        if rank:
            factors[entry + 2 * index] = randn(rank, inputs, dtype=dtype) / 8
            factors[entry + 2 * index + 1] = randn(rank, width, dtype=dtype)
    return factors


def expected_delta(x, factors, widths=WIDTHS, entry=ENTRY):
    slices = []
    for index, width in enumerate(widths):
        a, b = factors.get(entry + 2 * index), factors.get(entry + 2 * index + 1)
        zeros = x.new_zeros(len(x), width).double()
        slices.append(zeros if a is None else x.double() @ a.double().T @ b.double())
    return torch.cat(slices, dim=1)


def run_mix(kernels, mix, dtype, inputs=INPUTS, widths=WIDTHS, num_programs=None, **paging):
    adapters = [random_factors(ranks, dtype, inputs, widths) for _, ranks in mix]
    paged = page_adapters(adapters[1:], ENTRY + 6, dtype, **paging)
    row_slots = [slot for slot, (rows, _) in enumerate(mix) for _ in range(rows)]
    tiles = lora_work(kernels, row_slots, [max(ranks) for _, ranks in mix], num_programs)
    x = randn(len(row_slots), inputs, dtype=dtype)

    def run():
        a_output = kernels.lora_shrink(x, paged, tiles, ENTRY, len(widths))
        return kernels.lora_expand(a_output, paged, tiles, ENTRY, widths)

    segments = zip(x.split([rows for rows, _ in mix]), adapters, strict=True)
    assert_close(run(), torch.cat([expected_delta(*segment, widths) for segment in segments]))
    return run


@each_backend
@each_dtype
@pytest.mark.parametrize("mix", MIXES)
def test_each_row_gets_its_own_adapters_delta(kernels, dtype, mix):
    run_mix(kernels, MIXES[mix], dtype)


@pytest.mark.parametrize("lines_per_page", [1, 2, 64])
def test_any_page_size_and_fewer_programs_than_tiles(lines_per_page):
    run_mix(gpu, MIXES["skewed"], torch.float32, num_programs=2, lines_per_page=lines_per_page)


@pytest.mark.gpu
def test_long_and_empty_segments_at_full_width_give_the_same_bits_every_time():
    mix = [(0, (0,) * 3), (4000, (16,) * 3), (1, (256,) * 3), (1, (8,) * 3), (0, (64,) * 3)]
    shape = dict(inputs=4096, widths=(4096, 1024, 1024), line=256, lines_per_page=4096)
    run = run_mix(gpu, mix, torch.bfloat16, **shape)
    first = run()
    assert all(torch.equal(run(), first) for _ in range(50))


@pytest.mark.gpu
def test_adapters_beyond_32_bit_offsets():
    paging = dict(line=32, lines_per_page=64, first_page=2**31 // 2048 + 1)
    run_mix(gpu, MIXES["skewed"], torch.bfloat16, **paging)


@each_backend
@each_dtype
@pytest.mark.parametrize("mix", MIXES)
def test_a_gated_expand_activates_the_product_with_each_rows_delta(kernels, dtype, mix):
    run_gated(kernels, MIXES[mix], dtype, 150, line=32)


@each_dtype
def test_a_gated_expand_of_tall_tiles_whole_lines_and_a_split_product(dtype):
    mix = [(3, (0, 0)), (1100 if DEVICE.type == "cuda" else 20, (16, 8)), (2, (48, 3))]
    run_gated(gpu, mix, dtype, 1400, num_splits=2, num_programs=2, line=256, lines_per_page=7)


def run_gated(kernels, mix, dtype, width, num_splits=1, num_programs=None, **paging):
    widths, counts = (width, width), [rows for rows, _ in mix]
    adapters = [random_factors(ranks[:2], dtype, widths=widths) for _, ranks in mix]
    paged = page_adapters(adapters[1:], ENTRY + 4, dtype, **paging)
    row_slots = [slot for slot, rows in enumerate(counts) for _ in range(rows)]
    tiles = lora_work(kernels, row_slots, [max(ranks) for _, ranks in mix], num_programs)
    x = randn(len(row_slots), INPUTS, dtype=dtype)
    base = randn(len(x), num_splits, 2 * width, dtype=dtype)
    bias, row_scales, column_scales = randn(2 * width, dtype=dtype), randn(len(x)), randn(2 * width)
    product = Product(base, None, bias, row_scales / FP8_HEADROOM, column_scales)

    a_output = kernels.lora_shrink(x, paged, tiles, ENTRY, 2)
    gated = kernels.expand_and_activate(product, a_output, paged, tiles, ENTRY, SILU)

    segments = zip(x.split(counts), adapters, strict=True)
    delta = torch.cat([expected_delta(*segment, widths) for segment in segments])
    scaled = base.double().sum(1) * row_scales[:, None] * column_scales
    gate, up = (scaled + bias + delta).chunk(2, dim=1)
    assert_close(gated.values, torch.nn.functional.silu(gate) * up)


@each_backend
def test_expand_ignores_what_lies_beyond_a_rank(kernels):
    factors = random_factors((3, 0, 5), torch.float32)
    paged = page_adapters([factors], ENTRY + 6, torch.float32)
    tiles = lora_work(kernels, [1, 1], [0, 5])
    x = randn(2, INPUTS)
    a_output = kernels.lora_shrink(x, paged, tiles, ENTRY, 3)
    a_output[:, :, 0, 3:] = a_output[:, :, 1] = a_output[:, :, 2, 5:] = torch.nan
    assert_close(
        kernels.lora_expand(a_output, paged, tiles, ENTRY, WIDTHS), expected_delta(x, factors)
    )


@each_backend
@each_dtype
def test_each_expert_has_its_own_weights_and_factors(kernels, dtype):
    num_experts, num_slots, widths = 4, 3, (40, 40)
    weights = randn(num_experts, sum(widths), INPUTS, dtype=dtype)
    adapters = [{}, {}, {}]
    for slot, expert, ranks in [(1, 0, (2, 20)), (1, 3, (4, 4)), (2, 1, (0, 8)), (2, 3, (1, 1))]:
        adapters[slot] |= random_factors(ranks, dtype, widths=widths, entry=4 * expert)
    pairs = [(0, 0), *[(0, 1)] * 18, (1, 1), (1, 2), (1, 2), (3, 0), (3, 1), (3, 2)]
    experts, slots = ints(pairs).T
    keys = experts * num_slots + slots
    x = randn(len(pairs), INPUTS, dtype=dtype)

    product = kernels.grouped_gemm(x, weights, kernels.routed_tiles(keys, num_slots, False, 16, 3))
    assert_close(product, torch.einsum("ri,roi->ro", x.double(), weights[experts].double()))

    paged = page_adapters(adapters[1:], 4 * num_experts, dtype)
    tiles = kernels.routed_tiles(keys, num_slots, True, 16, 5)
    work = LoraTiles(tiles, tiles, 32)
    delta = kernels.lora_expand(kernels.lora_shrink(x, paged, work, 0, 2), paged, work, 0, widths)
    rows = zip(x[:, None], pairs, strict=True)
    expected = [expected_delta(row, adapters[slot], widths, 4 * e) for row, (e, slot) in rows]
    assert_close(delta, torch.cat(expected))


@pytest.mark.parametrize("by_slot", [False, True])
def test_routed_tiles_match_their_reference_across_blocks(by_slot):
    keys = (torch.rand(2500, device=DEVICE) ** 4 * 40).int().sort().values
    keys[-70:] = NO_EXPERT
    ours, theirs = (k.routed_tiles(keys, 4, by_slot, 16, 1).used() for k in (gpu, reference))
    columns = [FIRST_ROW, NUM_ROWS, EXPERT, START, END] + [SLOT] * by_slot
    assert torch.equal(ours[:, columns], theirs[:, columns])
    assert ours[:, NUM_ROWS].sum() == 2500 - 70


@each_backend
@each_dtype
def test_rows_come_from_the_adapter_or_else_the_default(kernels, dtype):
    table, vector = randn(7, 300, dtype=dtype), randn(1, 300, dtype=dtype)
    paged = page_adapters([{0: vector, 1: table}, {1: vector}], 2, dtype)
    slots, default = ints([0, 1, 1, 2, 2]), randn(5, 300, dtype=dtype)

    rows = kernels.adapter_rows(default, paged, slots, 1, ints([0, 6, 7, 0, 1]))
    assert torch.equal(rows, torch.stack([default[0], table[6], default[2], vector[0], default[4]]))
    vectors = kernels.adapter_rows(default[0], paged, slots, 0, None)
    is_adapted = torch.tensor([0, 1, 1, 0, 0], dtype=torch.bool, device=DEVICE)[:, None]
    assert torch.equal(vectors, torch.where(is_adapted, vector, default[0]))
