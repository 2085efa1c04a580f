"""The decoder that every family shares: a stack of the blocks that its spec lists."""

from torch import Tensor

from loramux.models.batch import Batch
from loramux.models.blocks.attention import Attention
from loramux.models.blocks.experts import MixtureOfExperts
from loramux.models.blocks.mlp import Mlp
from loramux.models.blocks.norm import Norm
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.specs import ExpertsSpec, LayerSpec, MlpSpec
from loramux.models.blocks.vocabulary import Embedding, Head
from loramux.models.spec import FINAL_NORM, Site
from loramux_kernels.operands import Product


class Layer:
    def __init__(self, parts: Parts, layer: int, spec: LayerSpec) -> None:
        self._kernels, self._parallel = parts.kernels, parts.layout.parallel
        self._mixer = Attention(parts, layer, spec.mixer)
        self._feed_forward: Mlp | MixtureOfExperts
        match spec.feed_forward:
            case MlpSpec():
                self._feed_forward = Mlp(parts, layer)
            case ExpertsSpec():
                self._feed_forward = MixtureOfExperts(parts, layer, spec.feed_forward)
        self._mixer_norm = Norm(parts, Site(spec.mixer_norm, layer), self._mixer.takes_fp8)
        self._feed_forward_norm = Norm(
            parts, Site(spec.feed_forward_norm, layer), self._feed_forward.takes_fp8
        )

    def __call__(self, residual: Tensor, branch: Product | None, batch: Batch) -> Product:
        """Each norm adds the branch before it to `residual`; the last is returned unadded."""
        x = self._mixer_norm(residual, branch, batch.adapters)
        branch = self._sum_shards(self._mixer(x, batch))
        x = self._feed_forward_norm(residual, branch, batch.adapters)
        return self._sum_shards(self._feed_forward(x, batch))

    def _sum_shards(self, branch: Product) -> Product:
        if self._parallel.size == 1:
            return branch
        return Product(self._parallel.all_reduce(self._kernels.finish_product(branch)))


class Decoder:
    """One shard of a model: `embedding`, then the decoder itself, then `head`."""

    def __init__(self, parts: Parts) -> None:
        spec = parts.layout.spec
        self.embedding = Embedding(parts)
        self.head = Head(parts, self.embedding)
        self._embedding_scale = spec.embedding_scale
        self._layers = [Layer(parts, index, layer) for index, layer in enumerate(spec.layers)]
        self._final_norm = Norm(parts, FINAL_NORM)

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """From `embeddings`, [rows, hidden size], which it overwrites, to the head's input."""
        residual, branch = embeddings, None
        if self._embedding_scale != 1:
            residual.mul_(self._embedding_scale)
        for layer in self._layers:
            branch = layer(residual, branch, batch)
        return self._final_norm(residual, branch, batch.adapters).values
