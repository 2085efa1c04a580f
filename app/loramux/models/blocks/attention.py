"""Grouped-query attention with rotary positions, over the paged KV cache."""

import torch
from torch import Tensor

from loramux.models.batch import AdapterBatch, Batch
from loramux.models.blocks.linear import Linear
from loramux.models.blocks.mixer_specs import AttentionSpec, QkNorm
from loramux.models.blocks.norm import Norm
from loramux.models.blocks.parts import Parts
from loramux.models.layout import length
from loramux.models.rope import query_gains
from loramux.models.spec import Site
from loramux_kernels.interface import HeadNorms, QkvLayout
from loramux_kernels.operands import SIGMOID, Activations, Product


class Attention:
    is_divided = True

    def __init__(self, parts: Parts, layer: int, spec: AttentionSpec) -> None:
        layout, projections = parts.layout, parts.layout.layers[layer]
        self._spec, self._kernels, self._parallel = spec, parts.kernels, layout.parallel
        self._heads = layout.heads[layer]
        self._kv_layer = layer if spec.kv_layer is None else spec.kv_layer
        self._cos_sin = parts.rope_table(spec.rope)
        self._qkv = Linear(parts, projections["qkv"])
        self._gate = Linear(parts, projections["gate"]) if spec.has_gate_layer else None
        self._output = Linear(parts, projections["output"])
        names = spec.norms(layout.spec.hidden_size)
        self._norms = [Norm(parts, Site(name, layer)) for name in names]
        self._unweighted = self._sinks = self._query_gains = None
        if spec.qk_norm is QkNorm.UNWEIGHTED:
            ones = parts.place(torch.ones(spec.head_dim))
            self._unweighted = HeadNorms(ones, ones, layout.spec.norm_eps)
        if spec.has_sinks:
            self._sinks = parts.constant(
                Site("sinks", layer), layout.parallel.share(spec.num_heads)
            )
        if (gains := query_gains(spec.rope, parts.num_positions)) is not None:
            self._query_gains = parts.place(gains)[:, None, None]
        self.takes_fp8 = self._qkv.weight.takes_fp8

    def __call__(self, x: Activations, batch: Batch) -> Product:
        spec, kernels, adapters = self._spec, self._kernels, batch.adapters
        kv, tiles = batch.kv[self._kv_layer], batch.attention[self._heads]
        qkv = self._qkv(x, adapters)
        if spec.qk_norm is QkNorm.ALL_HEADS:
            qkv = self._normalize_all_heads(kernels.finish_product(qkv), adapters)
        norms = self._head_norms(adapters)
        queries = kernels.rope_and_store(qkv, norms, self._cos_sin, batch.places, kv, spec.layout)
        if self._query_gains is not None:
            queries *= self._query_gains.index_select(0, batch.places.positions)
        heads = kernels.attention(
            queries, kv, tiles, spec.scale, spec.window, spec.soft_cap, self._sinks
        )
        if self._gate:
            heads = kernels.gate_heads(
                heads, None, self._gate(x, adapters), SIGMOID, 0, spec.head_dim
            )
        elif spec.layout is QkvLayout.GATED_QKV:
            heads = kernels.gate_heads(heads, None, qkv, SIGMOID, spec.head_dim, 2 * spec.head_dim)
        return self._output(Activations(heads.flatten(1)), adapters)

    def _head_norms(self, adapters: AdapterBatch | None) -> HeadNorms | None:
        if self._spec.qk_norm is not QkNorm.EACH_HEAD:
            return self._unweighted
        norms = [norm.for_rows(adapters) for norm in self._norms]
        query, key = norms[0], norms[-1]  # a layer without keys has only the first
        return HeadNorms(query.weight, key.weight, query.eps, query.offset, self._spec.norms_values)

    def _normalize_all_heads(self, qkv: Tensor, adapters: AdapterBatch | None) -> Product:
        """The mean of the shards' mean squares is the whole's, even if they repeat KV heads."""
        held = self._qkv.projection.outputs
        parts = qkv.split_with_sizes([length(rows) for rows in held], dim=1)[:2]
        # In float64, which hides that torch's order of summing depends on the number of rows.
        squares = torch.stack([part.double().square().mean(1, keepdim=True) for part in parts])
        squares = self._parallel.all_reduce(squares.float()) / self._parallel.size
        for part, square, norm, rows in zip(parts, squares, self._norms, held[:2], strict=True):
            weight, eps, _ = norm.for_rows(adapters)
            part.copy_(part * torch.rsqrt(square + eps) * weight[..., rows])
        return Product(qkv)
