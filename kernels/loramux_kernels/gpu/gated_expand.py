"""The MLP's expand and its gate in one kernel, so that the widest delta never reaches memory.

It has to follow the base product, where a plain expand runs beside it. So it is for large steps,
whose products leave the GPU no room for another kernel anyway.
"""

import triton
import triton.language as tl
from torch import Tensor

from loramux_kernels.gpu.common import (
    END,
    FIRST_ROW,
    START,
    TILE_COLUMNS,
    count_splits,
    load_product,
    tile_rows,
)
from loramux_kernels.gpu.factors import (
    RANK,
    RANK_BLOCK,
    Expansion,
    expand_any_rank,
    expand_held,
    find_factor,
    hold_low_rank,
)
from loramux_kernels.gpu.gates import apply_gate
from loramux_kernels.operands import Activation, Activations, Product
from loramux_kernels.paging import PagedAdapters
from loramux_kernels.tiles import LoraTiles

# On an H100 it saves an 8B Llama 3% of a step at 512 rows and 4 to 7% at 2,048. At 256 it costs 1%.
GATED_EXPAND_ROWS = 385
_BLOCK_COLUMNS, _NUM_STAGES = 64, 3  # with 128 columns, an FP8 product's scales fill the registers


@triton.jit
def _gate_block(
    gate_up: tl.tuple,
    to_gate: tl.tensor,
    to_up: tl.tensor,
    out: tl.tuple,
    block: tl.tensor,
    ACTIVATION: tl.constexpr,
    BASE_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Add two deltas to a block of the group's columns, gate it, and store it."""
    out_ptr, rows, in_tile, columns = out
    columns += block * columns.shape[1]
    inside = columns < WIDTH
    gate = load_product(gate_up, rows, columns, inside, 2 * WIDTH, BASE_SPLITS) + to_gate
    up = load_product(gate_up, rows, columns + WIDTH, inside, 2 * WIDTH, BASE_SPLITS) + to_up
    function: tl.constexpr = ACTIVATION.function
    gated = apply_gate(gate, up, function, ACTIVATION.sharpness, ACTIVATION.limit)
    out_ptrs = out_ptr + rows * WIDTH + columns
    tl.store(out_ptrs, gated.to(out_ptr.dtype.element_ty), mask=in_tile & inside)


@triton.jit(do_not_specialize=["entry", "num_rows", "table_stride"])
def _gated_expand_kernel(
    gate_up: tl.tuple,
    a_output_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    descriptors_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    count_ptr: tl.tensor,
    entry: tl.tensor,
    num_rows: tl.tensor,
    table_stride: tl.tensor,
    max_lora_rank: tl.tensor,
    ACTIVATION: tl.constexpr,
    BASE_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    E: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """One program: one group of the lines of both slices, for its share of the tiles."""
    ROW_LINES: tl.constexpr = (WIDTH + E.line - 1) // E.line
    LINE_BLOCKS: tl.constexpr = E.line // BLOCK_COLUMNS
    group_start = tl.program_id(0) * E.group_lines
    group_lines = tl.minimum(E.group_lines, ROW_LINES - group_start)
    tables = descriptors_ptr, page_tables_ptr, table_stride, entry
    a_output = a_output_ptr, num_rows, max_lora_rank
    in_block = tl.arange(0, BLOCK_COLUMNS)[None, :]

    for tile in range(tl.program_id(1), tl.load(count_ptr), tl.num_programs(1)):
        tile_ptr = tiles_ptr + tile * TILE_COLUMNS
        gate = find_factor(tile_ptr, tables, a_output, 0, group_start, E, BLOCK_ROWS)
        up = find_factor(tile_ptr, tables, a_output, 1, group_start, E, BLOCK_ROWS)
        first_block = tl.load(tile_ptr + START) * LINE_BLOCKS
        end_block = tl.minimum(tl.load(tile_ptr + END), group_lines) * LINE_BLOCKS
        rows, in_tile = tile_rows(tile_ptr, BLOCK_ROWS)
        rows = tl.where(in_tile, rows, tl.load(tile_ptr + FIRST_ROW))  # so that all can be read
        out = out_ptr, rows[:, None], in_tile[:, None], group_start * E.line + in_block

        if tl.maximum(gate[RANK], up[RANK]) <= RANK_BLOCK:
            held_gate = hold_low_rank(pool_ptr, gate, ROW_LINES, group_lines, E)
            held_up = hold_low_rank(pool_ptr, up, ROW_LINES, group_lines, E)
            for block in tl.range(first_block, end_block, num_stages=NUM_STAGES):
                step, across = block // LINE_BLOCKS, block % LINE_BLOCKS * BLOCK_COLUMNS + in_block
                to_gate = expand_held(pool_ptr, held_gate, step, across, E)
                to_up = expand_held(pool_ptr, held_up, step, across, E)
                _gate_block(gate_up, to_gate, to_up, out, block, ACTIVATION, BASE_SPLITS, WIDTH)
        else:
            for block in range(first_block, end_block):
                step, across = block // LINE_BLOCKS, block % LINE_BLOCKS * BLOCK_COLUMNS + in_block
                to_gate = expand_any_rank(pool_ptr, gate, ROW_LINES, step, across, E)
                to_up = expand_any_rank(pool_ptr, up, ROW_LINES, step, across, E)
                _gate_block(gate_up, to_gate, to_up, out, block, ACTIVATION, BASE_SPLITS, WIDTH)


def expand_and_activate(
    gate_up: Product,
    a_output: Tensor,
    adapters: PagedAdapters,
    tiles: LoraTiles,
    entry: int,
    activation: Activation,
) -> Activations:
    (_, num_rows, _, max_lora_rank), shapes = a_output.shape, Expansion.of(a_output, adapters)
    out = gate_up.base.new_empty(num_rows, gate_up.base.shape[-1] // 2)
    num_groups = triton.cdiv(out.shape[1], shapes.group_lines * shapes.line)
    _gated_expand_kernel[num_groups, tiles.expand.num_programs](
        tuple(gate_up),
        a_output,
        out,
        adapters.lines,
        adapters.page_tables,
        adapters.descriptors,
        tiles.expand.table,
        tiles.expand.count,
        entry,
        num_rows,
        adapters.page_tables.stride(0),
        max_lora_rank,
        activation,
        BASE_SPLITS=count_splits(gate_up),
        WIDTH=out.shape[1],
        E=shapes,
        BLOCK_ROWS=tiles.expand.max_rows,
        BLOCK_COLUMNS=min(_BLOCK_COLUMNS, shapes.line),
        NUM_STAGES=_NUM_STAGES if count_splits(gate_up) == 1 else 1,  # or shared memory runs out
        num_stages=1,
    )
    return Activations(out)
