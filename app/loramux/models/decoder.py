"""The decoder that every family shares."""

from torch import Tensor

from loramux.models.batch import Batch
from loramux.models.blocks.experts import MixtureOfExperts
from loramux.models.blocks.linear import Linear, Norm, Parts, Projected
from loramux.models.blocks.vocabulary import Embedding, Head
from loramux.models.layout import LayerLayout
from loramux.models.rope import rope_table
from loramux.models.spec import FINAL_NORM, Site
from loramux_kernels.interface import HeadNorms


class Attention:
    def __init__(self, parts: Parts, layer: int, cos_sin: Tensor) -> None:
        self._spec = parts.layout.spec
        self._kernels = parts.kernels
        self._layer = layer
        self._cos_sin = cos_sin
        self._qkv = Linear(parts, parts.layout.layers[layer].qkv)
        self._output = Linear(parts, parts.layout.layers[layer].output)
        names = ("q_norm", "k_norm") if self._spec.qk_norm else ()
        self._head_norms = [Norm(parts, Site(name, layer)) for name in names]

    def __call__(self, x: Tensor, batch: Batch) -> Projected:
        spec, kv = self._spec, batch.kv[self._layer]
        qkv, delta = self._qkv(x, batch.adapters)
        norms = None
        if self._head_norms:
            query_weight, key_weight = (norm.weight(batch.adapters) for norm in self._head_norms)
            norms = HeadNorms(query_weight, key_weight, spec.norm_eps)
        queries = self._kernels.rope_and_store(qkv, delta, norms, self._cos_sin, batch.places, kv)
        window = spec.windows[self._layer]
        values = self._kernels.attention(queries, kv, batch.attention, spec.attention_scale, window)
        return self._output(values.flatten(1), batch.adapters)


class FeedForward:
    def __init__(self, parts: Parts, layout: LayerLayout) -> None:
        self._kernels = parts.kernels
        self._gate_up = Linear(parts, layout.gate_up)
        self._down = Linear(parts, layout.down)

    def __call__(self, x: Tensor, batch: Batch) -> Projected:
        gate_up = self._gate_up(x, batch.adapters)
        return self._down(self._kernels.silu_and_multiply(*gate_up), batch.adapters)


class Layer:
    def __init__(self, parts: Parts, layer: int, cos_sin: Tensor) -> None:
        layout = parts.layout.layers[layer]
        self._parallel = parts.layout.parallel
        self._attention_norm = Norm(parts, Site("input_layernorm", layer))
        self._attention = Attention(parts, layer, cos_sin)
        self._mlp_norm = Norm(parts, Site("post_attention_layernorm", layer))
        self._mlp = MixtureOfExperts(parts, layout) if layout.router else FeedForward(parts, layout)

    def __call__(self, residual: Tensor, branch: Projected | None, batch: Batch) -> Projected:
        """Each norm adds the branch before it to `residual`; the last is returned unadded."""
        x = self._attention_norm(residual, branch, batch.adapters)
        branch = self._sum_shards(self._attention(x, batch))
        x = self._mlp_norm(residual, branch, batch.adapters)
        return self._sum_shards(self._mlp(x, batch))

    def _sum_shards(self, branch: Projected) -> Projected:
        if self._parallel.size == 1:
            return branch
        return Projected(self._parallel.all_reduce(branch.summed()))


class Decoder:
    """One shard of a model: `embedding`, then the decoder itself, then `head`."""

    def __init__(self, parts: Parts, num_positions: int) -> None:
        spec = parts.layout.spec
        cos_sin = rope_table(spec, num_positions).to(parts.device)
        self.embedding = Embedding(parts)
        self.head = Head(parts, self.embedding)
        self._embedding_scale = spec.embedding_scale
        self._layers = [Layer(parts, layer, cos_sin) for layer in range(spec.num_layers)]
        self._final_norm = Norm(parts, FINAL_NORM)

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """From `embeddings`, [rows, hidden size], which it overwrites, to the head's input."""
        residual, branch = embeddings, None
        if self._embedding_scale != 1:
            residual.mul_(self._embedding_scale)
        for layer in self._layers:
            branch = layer(residual, branch, batch)
        return self._final_norm(residual, branch, batch.adapters)
