"""How a model's layers share out the pool's equal pages.

Layers with the same window and heads form a *cache group*. A *block* is 16 tokens of one group. It
takes one page, or several that each hold some of its layers, and each of those has a block table.

    Llama, 32 layers      one group      [32 layers]
    Gemma 3, 48 layers    8 full         [8]
                          40 windowed    [8] [8] [8] [8] [8]

    a page in 16 bits     [layers, kv heads, 2, tokens, head_dim]
    a page in FP8         the same in codes, then [layers, kv heads, 2, tokens] float32 scales

Recurrent layers keep no tokens. Their states fill a fixed number of pages for each sequence.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from loramux_kernels.operands import FP8
from loramux_kernels.paging import PagedKV, PagedState

PAGE_TOKENS = 16
_MOST_WASTE = 1 / 16  # of a block, before smaller pages are preferred


class KvShape(NamedTuple):
    """What one attention layer stores on one shard."""

    window: int
    num_kv_heads: int
    head_dim: int


class StateShape(NamedTuple):
    """What one recurrent layer stores on one shard, in float32. No line straddles two pages."""

    num_lines: int
    line_width: int


class CacheGroup(NamedTuple):
    window: int
    """0 if its layers read every token."""
    pages_per_block: int


class CacheShape(NamedTuple):
    """All that the scheduler knows of a model's layers."""

    groups: tuple[CacheGroup, ...] = (CacheGroup(0, 1),)
    state_pages: int = 0

    @property
    def pages_per_block(self) -> int:
        """Over all the groups, which is also how many block tables a sequence has."""
        return sum(group.pages_per_block for group in self.groups)

    def count_pages(self, num_tokens: int, max_chunk: int, page_tokens: int = PAGE_TOKENS) -> int:
        """The most that a sequence holds at one time, on its way to `num_tokens`."""
        total = self.state_pages
        for window, pages_per_block in self.groups:
            # A window and a chunk may begin on the last token of a block.
            span = min(num_tokens, window + max_chunk + page_tokens - 2) if window else num_tokens
            total += -(-span // page_tokens) * pages_per_block
        return total


class PageLayout:
    def __init__(
        self, kv: Mapping[int, KvShape], states: Mapping[int, StateShape], is_fp8: bool
    ) -> None:
        """Both are by layer, and leave out the layers that store nothing of the kind."""
        self.is_fp8, self._states = is_fp8, states
        self._groups: defaultdict[KvShape, list[int]] = defaultdict(list)
        for layer, shape in kv.items():
            self._groups[shape].append(layer)
        self._line_width = max((shape.line_width for shape in states.values()), default=0)
        self._kv_size = self._choose_kv_size()

    def count_elements(self, dtype: torch.dtype) -> int:
        """A page's size in the pool's own type, which is that of the adapters in it."""
        num_bytes = max(
            self._kv_size * (1 if self.is_fp8 else dtype.itemsize), 4 * self._line_width
        )
        # Whole vectors of every group, and whole lines of an adapter.
        unit = math.lcm(*(shape.head_dim for shape in self._groups))
        unit = math.lcm(unit, 1024) if self.is_fp8 else unit * dtype.itemsize
        return -(-num_bytes // unit) * unit // dtype.itemsize

    def describe(self, dtype: torch.dtype) -> CacheShape:
        groups = tuple(CacheGroup(shape.window, len(self._deal(shape))) for shape in self._groups)
        if not self._states:
            return CacheShape(groups)
        lines_per_page = self.count_elements(dtype) * dtype.itemsize // (4 * self._line_width)
        num_lines = sum(shape.num_lines for shape in self._states.values())
        return CacheShape(groups, -(-num_lines // lines_per_page))

    def view_kv(self, pool: Tensor, block_tables: Tensor) -> dict[int, PagedKV]:
        """Each layer's part of `pool`, [pages, elements of a page], with its own block table."""
        views, tables = {}, iter(block_tables)
        for shape in self._groups:
            for layers, table in zip(self._deal(shape), tables, strict=False):
                vectors = (len(layers), shape.num_kv_heads, 2, PAGE_TOKENS)
                size = math.prod(vectors) * shape.head_dim
                pages = (pool.view(FP8) if self.is_fp8 else pool)[:, :size]
                pages, scales = pages.unflatten(1, (*vectors, shape.head_dim)), None
                if self.is_fp8:
                    scales = pool.view(torch.float32)[:, size // 4 :][:, : math.prod(vectors)]
                    scales = scales.unflatten(1, vectors)
                for index, layer in enumerate(layers):
                    own_scales = None if scales is None else scales[:, index]
                    views[layer] = PagedKV(pages[:, index], table, own_scales)
        return views

    def view_states(self, pool: Tensor, page_tables: Tensor) -> dict[int, PagedState]:
        views, first_line = {}, 0
        for layer, shape in self._states.items():
            pages = pool.view(torch.float32).unfold(1, self._line_width, self._line_width)
            views[layer] = PagedState(pages, page_tables, first_line)
            first_line += shape.num_lines
        return views

    def _layer_size(self, shape: KvShape) -> int:
        """In elements, or for FP8 in bytes."""
        return shape.num_kv_heads * 2 * PAGE_TOKENS * (shape.head_dim + 4 * self.is_fp8)

    def _choose_kv_size(self) -> int:
        """The largest page that every group nearly fills. With one group, it holds every layer."""
        groups = [(self._layer_size(shape), len(layers)) for shape, layers in self._groups.items()]

        def waste(page: int) -> float:
            taken = (-(-count // (page // size)) * page / (count * size) for size, count in groups)
            return max(max(taken) - 1, _MOST_WASTE)

        smallest = max(size for size, _ in groups)
        pages = {size * (index + 1) for size, count in groups for index in range(count)}
        return min((page for page in pages if page >= smallest), key=lambda p: (waste(p), -p))

    def _deal(self, shape: KvShape) -> list[list[int]]:
        """The layers in each page of a group's block."""
        layers, per_page = self._groups[shape], self._kv_size // self._layer_size(shape)
        return [layers[first : first + per_page] for first in range(0, len(layers), per_page)]
