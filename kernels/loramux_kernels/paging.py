"""How kernels find KV and adapter weights in the one pool that holds both."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class PagedAdapters:
    """The resident adapters, paged like virtual memory.

    An adapter is one buffer of equal *lines*, and its page table maps that buffer onto any pages.
    The buffer holds *entries*: row-major matrices, each row zero-padded to whole lines. Both LoRA
    factors have one row per rank, so no rank is padded. A vector is a matrix of one row. Slot 0 has
    no entries, and base requests run in it.

    A projection's entries are consecutive: the factors of slice `s` of expert `e` are entries
    `first + 2 * (e * num_slices + s)` for A, and the next one for B transposed.
    """

    lines: Tensor
    """[pages * lines_per_page, line width]: a view of the whole pool."""
    lines_per_page: int
    page_tables: Tensor
    """[slots, most pages of one adapter] int32"""
    descriptors: Tensor
    """[slots, entries, 2] int32: an entry's first line, and its row count, 0 when it is absent."""

    @property
    def line_width(self) -> int:
        return self.lines.shape[1]

    def lines_per_row(self, width: int) -> int:
        return -(-width // self.line_width)

    def locate(self, slots: Tensor, lines: Tensor) -> Tensor:
        """Translate `lines` of the buffers in `slots` to rows of `self.lines`. They broadcast."""
        pages = self.page_tables[slots, lines // self.lines_per_page].long()
        return pages * self.lines_per_page + lines % self.lines_per_page

    def read(self, slots: Tensor, entries: Tensor | int, rows: Tensor, width: int) -> Tensor:
        """Copy out `rows`, which must exist. The indices broadcast; the result is [..., width]."""
        first_lines = self.descriptors[slots, entries, 0] + rows * self.lines_per_row(width)
        steps = torch.arange(self.lines_per_row(width), device=first_lines.device)
        lines = self.locate(slots[..., None], first_lines[..., None] + steps)
        found = self.lines.index_select(0, lines.flatten())
        return found.view(*first_lines.shape, -1)[..., :width]


@dataclass(frozen=True)
class PagedKV:
    """One layer's keys and values."""

    pages: Tensor
    """[pages, kv heads, 2, tokens per page, head_dim]: a view of the pool; keys, then values."""
    block_tables: Tensor
    """[batch slots, most pages of one sequence] int32: the pages of each running sequence."""
    scales: Tensor | None = None
    """For FP8 pages, float32 [pages, kv heads, 2, tokens per page], in the same pages of the pool.
    Each key and value has a scale of its own, so none saturates and none needs calibrating."""


@dataclass(frozen=True)
class PagedState:
    """One recurrent layer's state. A sequence's states are one buffer of lines, paged likewise."""

    pages: Tensor
    """[pages, lines per page, line width]: a float32 view of the pool."""
    page_tables: Tensor
    """[batch slots, pages of a state or more] int32"""
    first_line: int

    def skip(self, num_lines: int) -> "PagedState":
        return PagedState(self.pages, self.page_tables, self.first_line + num_lines)

    def locate(self, batch_slot: int, num_lines: int) -> tuple[Tensor, Tensor]:
        """An index into `pages`, for the first lines of one sequence."""
        lines = self.first_line + torch.arange(num_lines, device=self.pages.device)
        lines_per_page = self.pages.shape[1]
        return self.page_tables[batch_slot, lines // lines_per_page].long(), lines % lines_per_page
