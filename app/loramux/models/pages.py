"""One page of the pool, as it holds the keys and values of 16 tokens for every layer.

16 bits   [layers, kv heads, 2, tokens, head_dim]
FP8       the same in codes, then [layers, kv heads, 2, tokens] float32 scales
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from loramux_kernels.operands import FP8
from loramux_kernels.paging import PagedKV

PAGE_TOKENS = 16


class PageLayout(NamedTuple):
    num_layers: int
    num_kv_heads: int
    head_dim: int
    is_fp8: bool

    def count_elements(self, dtype: torch.dtype) -> int:
        """A page's size in the pool's own type, which is that of the adapters in it."""
        num_vectors = math.prod(self._vectors)
        if not self.is_fp8:
            return num_vectors * self.head_dim
        unit = math.lcm(self.head_dim, 1024)  # whole vectors, and whole lines of an adapter
        return -(-num_vectors * (self.head_dim + 4) // unit) * unit // dtype.itemsize

    def view_layers(self, pool: Tensor, block_tables: Tensor) -> list[PagedKV]:
        """Each layer's part of `pool`, which is [pages, elements of a page]."""
        shape = (*self._vectors, self.head_dim)
        if not self.is_fp8:
            return [PagedKV(pages, block_tables) for pages in pool.unflatten(1, shape).unbind(1)]
        codes = pool.view(FP8)[:, : math.prod(shape)].unflatten(1, shape)
        scales = pool.view(torch.float32)[:, math.prod(shape) // 4 :][:, : math.prod(self._vectors)]
        layers = zip(codes.unbind(1), scales.unflatten(1, self._vectors).unbind(1), strict=True)
        return [PagedKV(pages, block_tables, own_scales) for pages, own_scales in layers]

    @property
    def _vectors(self) -> tuple[int, ...]:
        return self.num_layers, self.num_kv_heads, 2, PAGE_TOKENS
