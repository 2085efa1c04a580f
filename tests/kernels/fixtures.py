"""Pools of scattered pages, filled with NaN wherever nothing should be read."""

import numpy as np
import pytest
import torch

from loramux_kernels import reference
from loramux_kernels.paging import PagedAdapters
from loramux_kernels.tiles import RANK_BLOCK, LoraTiles, Tiles, lora_tiles

gpu = pytest.importorskip("loramux_kernels.gpu")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's bfloat16 products are wrong, so that type is tested on a GPU only.
each_dtype = pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)],
    ids=str,
)
each_backend = pytest.mark.parametrize("kernels", [reference, gpu], ids=["reference", "triton"])


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(actual, expected):
    """Each row must be within a few roundings of its own size, so that no row can hide."""
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[actual.dtype]
    assert actual.shape == expected.shape
    errors = (actual.double() - expected.double()).norm(dim=-1)
    assert (errors <= tolerance * expected.double().norm(dim=-1)).all()


def page_adapters(adapters, num_entries, dtype, line=32, lines_per_page=5, first_page=0):
    """Lay out `adapters`, a list of {entry: matrix}, in slots 1 and up."""
    descriptors = torch.zeros(len(adapters) + 1, num_entries, 2, dtype=torch.int32)
    buffers = []
    for slot, entries in enumerate(adapters, 1):
        lines = [torch.empty(0, line, dtype=dtype, device=DEVICE)]
        for entry, matrix in entries.items():
            descriptors[slot, entry] = torch.tensor([sum(map(len, lines)), len(matrix)])
            padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % line))
            lines.append(padded.reshape(-1, line))
        buffers.append(torch.cat(lines).split(lines_per_page))

    num_pages = sum(map(len, buffers)) + 3
    pool = torch.empty(first_page + num_pages, lines_per_page, line, dtype=dtype, device=DEVICE)
    pool[first_page:] = torch.nan
    free = (first_page + torch.randperm(num_pages)).tolist()
    page_tables = torch.zeros(len(adapters) + 1, max(map(len, buffers)), dtype=torch.int32)
    for slot, pages in enumerate(buffers, 1):
        for index, contents in enumerate(pages):
            page_tables[slot, index] = page = free.pop()
            pool[page, : len(contents)] = contents
    tables = page_tables.to(DEVICE), descriptors.to(DEVICE)
    return PagedAdapters(pool.view(-1, line), lines_per_page, *tables)


def lora_work(kernels, row_slots, slot_ranks, num_programs=None):
    height = kernels.lora_tile_rows(len(row_slots))
    tables = lora_tiles(np.array(row_slots, np.int32), np.array(slot_ranks, np.int32), height)
    lists = [Tiles.of(table, height, DEVICE) for table in tables]
    lists = [Tiles(t.table, t.count, height, num_programs or t.num_programs) for t in lists]
    return LoraTiles(*lists, max(-(-max(slot_ranks) // RANK_BLOCK), 1) * RANK_BLOCK)
