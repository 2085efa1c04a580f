"""The embedding and the head. Each shard holds a range of the vocabulary.

Both run outside the CUDA graphs, where an adapter that replaces a table or adds tokens can have
work and a width of its own.
"""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.models.batch import AdapterBatch, TableBatch
from loramux.models.blocks.linear import Linear
from loramux.models.blocks.parts import Parts
from loramux.models.formats.weight import DenseWeight
from loramux.models.spec import EMBEDDING, HEAD, Site
from loramux_kernels.operands import Activations, Product
from loramux_kernels.paging import PagedAdapters

_NO_ROW = 2**30
_RULED_OUT = -20_000.0  # a logit below this is that of a token which its adapter lacks
_TABLE_ROWS_AT_ONCE = 8192  # bounds the copy of a paged table that one product makes


class Table:
    """A row for each token."""

    def __init__(self, parts: Parts, site: Site) -> None:
        self._layout = parts.layout
        self.weight = parts.place(parts.checkpoint.read(site, rows=parts.layout.vocabulary))

    def read_as(self, token_ids: Tensor) -> Tensor:
        for token_id, other in self._layout.spec.read_as.items():
            token_ids = token_ids.masked_fill(token_ids == token_id, other)
        return token_ids

    def __call__(self, token_ids: Tensor, in_range: bool = False) -> Tensor:
        """Zeros for a token past the vocabulary, unless the caller knows all to be `in_range`."""
        layout = self._layout
        if layout.parallel.size == 1 and in_range:
            return self.weight.index_select(0, token_ids)
        local_ids = token_ids - layout.vocabulary.start
        held_ids = local_ids.clamp(0, len(self.weight) - 1)
        rows = self.weight[held_ids].masked_fill_((held_ids != local_ids)[:, None], 0)
        return layout.parallel.all_reduce(rows)


class Embedding:
    def __init__(self, parts: Parts) -> None:
        self._layout = parts.layout
        self._kernels = parts.kernels
        self._table = Table(parts, EMBEDDING)
        self.weight = self._table.weight
        # Rounded to the model's type, as in training.
        self._scale = float(torch.tensor(parts.layout.spec.lookup_scale).to(parts.dtype))

    def __call__(self, token_ids: Tensor, tables: TableBatch | None) -> Tensor:
        """Return [rows, hidden size] for int32 `token_ids`."""
        token_ids = self._table.read_as(token_ids)
        hidden = self._table(token_ids, in_range=tables is None)
        hidden = (
            self._normalize(hidden) if tables is None else self._adapt(hidden, token_ids, tables)
        )
        return hidden if self._scale == 1 else hidden.mul_(self._scale)

    def _normalize(self, hidden: Tensor) -> Tensor:
        spec = self._layout.spec
        if not spec.normalizes_lookup:
            return hidden
        return functional.rms_norm(hidden, (spec.hidden_size,), eps=spec.norm_eps)

    def _adapt(self, hidden: Tensor, token_ids: Tensor, tables: TableBatch) -> Tensor:
        layout, adapters = self._layout, tables.adapters

        def rows_or(default: Tensor, entry: int, rows: Tensor | None) -> Tensor:
            return self._kernels.adapter_rows(default, adapters.paged, adapters.slots, entry, rows)

        hidden = self._normalize(rows_or(hidden, layout.table_entries[EMBEDDING], token_ids))
        gains = rows_or(torch.zeros_like(hidden), layout.embedding.gain_entry, None)
        hidden.add_(self._delta(token_ids, adapters)).addcmul_(hidden, gains)

        own_rows = torch.full_like(token_ids, _NO_ROW)
        for edit in tables.edits:
            if edit.token_ids is not None:
                wanted = token_ids[edit.rows]
                nearest = torch.searchsorted(edit.token_ids, wanted)
                found = edit.token_ids[nearest.clamp(max=len(edit.token_ids) - 1)] == wanted
                own_rows[edit.rows] = torch.where(found, nearest, _NO_ROW)
        return rows_or(hidden, layout.token_row_entries[EMBEDDING], own_rows)

    def _delta(self, token_ids: Tensor, adapters: AdapterBatch) -> Tensor:
        """B @ A[:, token]: on a one-hot input, the shrink is a look-up."""
        spec, paged, entry = self._layout.spec, adapters.paged, self._layout.embedding.entry
        slots = adapters.slots[:, None]
        columns = token_ids.clamp(max=spec.vocab_size - 1)[:, None]
        first_lines, lora_ranks = paged.descriptors[slots, entry].unbind(2)
        ranks = torch.arange(adapters.tiles.max_lora_rank, device=token_ids.device)
        lines = first_lines + ranks * paged.lines_per_row(spec.vocab_size)
        lines = torch.where(ranks < lora_ranks, lines + columns // paged.line_width, 0)
        a_output = paged.lines[paged.locate(slots, lines), columns % paged.line_width].float()
        widths = (spec.hidden_size,)
        return self._kernels.lora_expand(
            a_output[None, :, None], paged, adapters.tiles, entry, widths
        )


class Head:
    def __init__(self, parts: Parts, embedding: Embedding) -> None:
        self._layout = parts.layout
        self._kernels = parts.kernels
        weight = parts.place(parts.checkpoint.read(HEAD, rows=parts.layout.vocabulary))
        # A config may claim a tie that its checkpoint does not keep; the tensors decide.
        if parts.layout.spec.tied_head and torch.equal(weight, embedding.weight):
            weight = embedding.weight
        self._weight = weight
        self._linear = Linear(parts, parts.layout.head, DenseWeight(parts.kernels, weight))

    def __call__(self, hidden: Tensor, tables: TableBatch | None) -> Tensor:
        """Return logits [rows, the batch's largest vocabulary], -inf past each row's own."""
        if tables is None:
            return self._bound(self._join_shards(self._kernels.linear(hidden, self._weight)))
        logits = self._adapted_logits(hidden, tables)
        if not self._layout.spec.logit_cap:
            return self._bound(logits)
        ruled_out = logits < _RULED_OUT  # which the cap would bring back
        return torch.where(ruled_out, logits, self._bound(logits.clone()))

    def _bound(self, logits: Tensor) -> Tensor:
        scale, cap = self._layout.spec.logit_scale, self._layout.spec.logit_cap
        if cap:
            return logits.mul_(scale / cap).tanh_().mul_(cap)
        return logits if scale == 1 else logits.mul_(scale)

    def _join_shards(self, logits: Tensor) -> Tensor:
        return self._layout.parallel.join_columns(logits, self._layout.spec.vocab_size)

    def _adapted_logits(self, hidden: Tensor, tables: TableBatch) -> Tensor:
        layout, paged = self._layout, tables.adapters.paged
        product = self._kernels.linear(hidden, self._weight)
        for edit in tables.edits:
            if edit.replaces_table:
                product[edit.rows] = self._times_table(
                    hidden[edit.rows],
                    paged,
                    edit.slot,
                    layout.table_entries[HEAD],
                    product.shape[1],
                )
        adapted = self._linear(Activations(hidden), tables.adapters, Product(product))
        logits = self._join_shards(self._kernels.finish_product(adapted))

        added = max((edit.vocab_size for edit in tables.edits), default=0) - logits.shape[1]
        if added > 0:
            logits = functional.pad(logits, (0, added), value=-torch.inf)
        entry = layout.token_row_entries[HEAD]
        for edit in tables.edits:
            if edit.token_ids is not None:
                own = self._times_table(
                    hidden[edit.rows], paged, edit.slot, entry, len(edit.token_ids)
                )
                logits[edit.rows, edit.token_ids] = own
        no_bias, slots = logits.new_zeros(layout.spec.vocab_size), tables.adapters.slots
        biases = self._kernels.adapter_rows(no_bias, paged, slots, layout.head_bias_entry, None)
        logits[:, : len(no_bias)] += biases
        return logits

    def _times_table(
        self, x: Tensor, paged: PagedAdapters, slot: int, entry: int, num_rows: int
    ) -> Tensor:
        """x @ table.T, for a table in an adapter's pages."""
        slots = torch.full((1,), slot, device=x.device)
        blocks = torch.arange(num_rows, device=x.device).split(_TABLE_ROWS_AT_ONCE)
        tables = (paged.read(slots, entry, rows, x.shape[1]).contiguous() for rows in blocks)
        return torch.cat([self._kernels.linear(x, table) for table in tables], dim=1)
