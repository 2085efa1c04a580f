"""From an adapter's weights to one shard's flat buffer: sharded, scaled, cast and ready to page.

`loramux_kernels.paging.PagedAdapters` describes the buffer.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.adapters.peft.reader import open_adapter
from loramux.adapters.weights import AdapterWeights
from loramux.errors import AdapterError
from loramux.models.checkpoint import Checkpoint
from loramux.models.layout import Projection, ShardLayout, Split, length
from loramux.models.spec import EMBEDDING, HEAD, Site

_WIDEST_LINE = 256
_NARROWEST_LINE = 16
_MOST_PADDING = 0.1


class TableChange(NamedTuple):
    """What an adapter does to the embedding or the head."""

    replaces_table: bool
    token_ids: Tensor | None


@dataclass(frozen=True)
class AdapterProfile:
    """What running an adapter takes. It is the same on every shard."""

    max_lora_rank: int
    has_vectors: bool
    """Gains, biases or norms inside the decoder."""
    table_changes: dict[Site, TableChange]
    vocab_size: int
    invocation_token_ids: tuple[int, ...]


@dataclass(frozen=True)
class PackedAdapter:
    lines: NDArray[np.uint8]
    """[lines, bytes of a line]"""
    descriptor: NDArray[np.int32]
    """[entries, 2] int32"""
    profile: AdapterProfile


class _Entry(NamedTuple):
    number: int
    matrix: Tensor
    factor: Tensor | float = 1.0


def choose_line_width(layout: ShardLayout) -> int:
    """The widest line that divides a page and pads this model's rows little. All shards agree."""
    spec, num_shards = layout.spec, layout.parallel.size
    sharded = [spec.intermediate_size, spec.num_heads * spec.head_dim]
    widths = [-(-width // num_shards) for width in sharded]
    widths += [spec.hidden_size, spec.hidden_size, layout.num_kv_heads * spec.head_dim]
    line = math.gcd(math.prod(layout.page_shape()), _WIDEST_LINE)
    while line > _NARROWEST_LINE:
        if sum(-width % line for width in widths) <= _MOST_PADDING * sum(widths):
            break
        line //= 2
    return line


def pack_adapter(
    location: str, base: Checkpoint, layout: ShardLayout, dtype: torch.dtype
) -> PackedAdapter:
    """Read a stored adapter, and pack this shard's part of it."""
    with open_adapter(location, base, check_values=False) as weights:
        return _pack(weights, base, layout, dtype)


def _pack(
    weights: AdapterWeights, base: Checkpoint, layout: ShardLayout, dtype: torch.dtype
) -> PackedAdapter:
    line = choose_line_width(layout)
    entries = [*_factors(weights, layout), *_vectors(weights, base, layout)]
    entries += _tables(weights, layout)
    sizes = [len(entry.matrix) * -(-entry.matrix.shape[1] // line) for entry in entries]

    # numpy asks for zeroed huge pages, where torch would fault in and clear small ones.
    memory = np.zeros((max(sum(sizes), 1), line * dtype.itemsize), np.uint8)
    lines = torch.from_numpy(memory).view(dtype)
    descriptor = np.zeros((layout.num_entries, 2), np.int32)
    first_line = 0
    for (number, matrix, factor), size in zip(entries, sizes, strict=True):
        if size == 0:
            continue
        if isinstance(factor, Tensor) or factor != 1:
            matrix = matrix.float() * factor
        rows = lines[first_line : first_line + size].view(len(matrix), -1)
        rows[:, : matrix.shape[1]] = matrix
        descriptor[number] = first_line, len(matrix)
        first_line += size
    if dtype == torch.float16 and not lines.isfinite().all():
        raise AdapterError("The adapter's weights overflow float16; serve in bfloat16 or float32")
    return PackedAdapter(memory, descriptor, _profile(weights))


def _factors(weights: AdapterWeights, layout: ShardLayout) -> Iterator[_Entry]:
    for site, delta in weights.deltas.items():
        projection, index = layout.slices[Site(site.name, site.layer)]
        entry, outputs = projection.a_entry(index, site.expert), projection.lora_outputs[index]
        gain = weights.gains.get(site)
        yield _Entry(entry, delta.a[projection.lora_ranks, projection.inputs], delta.scale)
        yield _Entry(entry + 1, delta.b[outputs].T, 1.0 if gain is None else gain[outputs])


def _vectors(weights: AdapterWeights, base: Checkpoint, layout: ShardLayout) -> Iterator[_Entry]:
    for site, weight in weights.norms.items():
        yield _Entry(layout.norm_entries[site], weight[None])
    biases = dict(weights.biases)
    if HEAD in biases:
        yield _Entry(layout.head_bias_entry, biases.pop(HEAD)[None])
    changed = (layout.slices[site][0] for site in (*weights.gains, *biases))
    for projection in {projection.entry: projection for projection in changed}.values():
        gain, shift = _gain_and_shift(weights.gains, biases, base, projection)
        yield _Entry(projection.gain_entry, gain[None] - 1)
        if projection.split is not Split.ROW or layout.parallel.tp_rank == 0:
            yield _Entry(projection.shift_entry, shift[None])


def _gain_and_shift(
    gains: dict[Site, Tensor], biases: dict[Site, Tensor], base: Checkpoint, projection: Projection
) -> tuple[Tensor, Tensor]:
    """Solve gain * (W x + base bias) + shift = gain * W x + the adapter's bias."""
    slice_gains, shifts = [], []
    for site, rows in zip(projection.sites, projection.outputs, strict=True):
        gain = gains[site][rows] if site in gains else torch.ones(length(rows))
        base_bias = torch.zeros(length(rows))
        if site.name in base.spec.biased:
            base_bias = base.read(site, "bias", rows).float().cpu()
        bias = biases[site][rows] if site in biases else base_bias
        slice_gains.append(gain)
        shifts.append(bias - gain * base_bias)
    return torch.cat(slice_gains), torch.cat(shifts)


def _tables(weights: AdapterWeights, layout: ShardLayout) -> Iterator[_Entry]:
    for site, table in weights.tables.items():
        yield _Entry(
            layout.table_entries[site], table[layout.vocabulary] if site == HEAD else table
        )
    for site, token_rows in weights.token_rows.items():
        yield _Entry(layout.token_row_entries[site], token_rows.rows)


def _profile(weights: AdapterWeights) -> AdapterProfile:
    vectors = {*weights.gains, *weights.biases, *weights.norms}
    changed = {*weights.deltas, *weights.tables, *weights.token_rows, *vectors}
    table_changes = {}
    for site in sorted(changed & {EMBEDDING, HEAD}):
        token_rows = weights.token_rows.get(site)
        token_ids = token_rows.token_ids.clone() if token_rows else None
        table_changes[site] = TableChange(site in weights.tables, token_ids)
    return AdapterProfile(
        max_lora_rank=max((delta.lora_rank for delta in weights.deltas.values()), default=0),
        has_vectors=bool(vectors - {EMBEDDING, HEAD}),
        table_changes=table_changes,
        vocab_size=weights.vocab_size,
        invocation_token_ids=weights.invocation_token_ids,
    )
