"""Grouped-query attention with rotary positions, over the paged KV cache."""

from loramux.models.batch import Batch
from loramux.models.blocks.linear import Linear
from loramux.models.blocks.norm import Norm
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.specs import AttentionSpec
from loramux.models.spec import Site
from loramux_kernels.interface import HeadNorms
from loramux_kernels.operands import Activations, Product


class Attention:
    def __init__(self, parts: Parts, layer: int, spec: AttentionSpec) -> None:
        self._spec, self._kernels, self._layer = spec, parts.kernels, layer
        self._norm_eps = parts.layout.spec.norm_eps
        self._cos_sin = parts.rope_table(spec.rope)
        self._qkv = Linear(parts, parts.layout.layers[layer]["qkv"])
        self._output = Linear(parts, parts.layout.layers[layer]["output"])
        self._head_norms = [Norm(parts, Site(name, layer)) for name in spec.norms()]
        self.takes_fp8 = self._qkv.weight.takes_fp8

    def __call__(self, x: Activations, batch: Batch) -> Product:
        spec, kv = self._spec, batch.kv[self._layer]
        qkv = self._qkv(x, batch.adapters)
        norms = None
        if self._head_norms:
            query_weight, key_weight = (norm.weight(batch.adapters) for norm in self._head_norms)
            norms = HeadNorms(query_weight, key_weight, self._norm_eps)
        queries = self._kernels.rope_and_store(qkv, norms, self._cos_sin, batch.places, kv)
        values = self._kernels.attention(queries, kv, batch.attention, spec.scale, spec.window)
        return self._output(Activations(values.flatten(1)), batch.adapters)
