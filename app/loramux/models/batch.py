"""What a forward pass is told about its rows. Rows are ordered by adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from loramux.models.layout import Heads
from loramux_kernels.interface import AttentionTiles, SequenceTiles, TokenPlaces
from loramux_kernels.paging import PagedAdapters, PagedKV, PagedState
from loramux_kernels.tiles import LoraTiles


@dataclass(frozen=True)
class AdapterBatch:
    """Which adapter each row uses."""

    paged: PagedAdapters
    slots: Tensor
    """[rows] int32"""
    tiles: LoraTiles
    has_vectors: bool
    """Whether any of them has gains, biases or norms. A batch without pays nothing for those."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Everything but the activations. It lives at fixed addresses, so that graphs can replay."""

    places: TokenPlaces
    token_ids: Tensor
    """[batch slots, positions]"""
    attention: Mapping[Heads, AttentionTiles]
    kv: Mapping[int, PagedKV]
    """By layer, as `states` is."""
    sequences: SequenceTiles | None
    states: Mapping[int, PagedState]
    adapters: AdapterBatch | None
    """None when every row is the base model's."""
    layer_inputs: Tensor | None = None
    """[layers, rows, width], which the decoder adds if the model has per-layer embeddings."""


@dataclass(frozen=True)
class TableEdit:
    """What one adapter does to the embedding or to the head, besides a low-rank delta."""

    rows: slice
    """The rows of the batch that use this adapter."""
    slot: int
    replaces_table: bool
    token_ids: Tensor | None
    """The tokens whose rows it replaces or adds, ascending."""
    vocab_size: int


@dataclass(frozen=True)
class TableBatch:
    """The adapters of a batch in which at least one changes the embedding, or the head."""

    adapters: AdapterBatch
    edits: Sequence[TableEdit]
