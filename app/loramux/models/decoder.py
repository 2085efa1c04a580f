"""The decoder that every family shares: a stack of the blocks that its spec lists."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from loramux.models.batch import Batch
from loramux.models.blocks import mixer_specs, specs
from loramux.models.blocks.attention import Attention
from loramux.models.blocks.experts import MixtureOfExperts
from loramux.models.blocks.experts_and_mlp import ExpertsBesideMlp, SharedExpert
from loramux.models.blocks.layer_inputs import LayerInput, LayerInputs
from loramux.models.blocks.layer_spec import SublayerSpec
from loramux.models.blocks.linear import sum_shards
from loramux.models.blocks.mlp import Mlp
from loramux.models.blocks.norm import Norm
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.recurrent import DeltaNet, ShortConv
from loramux.models.blocks.vocabulary import Embedding, Head
from loramux.models.spec import FINAL_NORM, Site
from loramux_kernels.operands import Activations, Branch, Product


class DecoderBlock(Protocol):
    takes_fp8: bool
    """Whether its first product multiplies FP8 activations."""
    is_divided: bool
    """Whether it returns only this shard's term of a sum."""

    def __call__(self, x: Activations, batch: Batch) -> Product: ...


BLOCKS: dict[type[specs.BlockSpec], Callable[[Parts, int, Any], DecoderBlock]] = {
    mixer_specs.AttentionSpec: Attention,
    mixer_specs.DeltaNetSpec: DeltaNet,
    mixer_specs.ShortConvSpec: ShortConv,
    specs.MlpSpec: Mlp,
    specs.ExpertsSpec: MixtureOfExperts,
    specs.SharedExpertSpec: SharedExpert,
    specs.ExpertsBesideMlpSpec: ExpertsBesideMlp,
    specs.LayerInputSpec: LayerInput,
}


class Sublayer:
    """A block between its norms."""

    def __init__(self, parts: Parts, layer: int, spec: SublayerSpec, stream_scale: float) -> None:
        model, before, after = parts.layout.spec, spec.norm_before, spec.norm_after
        self._kernels, self._parallel = parts.kernels, parts.layout.parallel
        self._block = BLOCKS[type(spec.block)](parts, layer, spec.block)
        self._before = Norm(parts, Site(before, layer)) if before else None
        self._after = Norm(parts, Site(after, layer), model.norm_after_eps) if after else None
        self._scale, self._stream_scale = model.residual_scale, stream_scale

    def __call__(self, residual: Tensor, branch: Branch | None, batch: Batch) -> Branch:
        """One kernel joins the last `branch` to `residual` and normalises it for this block."""
        before = self._before.for_rows(batch.adapters) if self._before else None
        x = self._kernels.add_rms_norm(residual, branch, before, self._block.takes_fp8)
        product = self._block(x, batch)
        if self._block.is_divided:
            product = sum_shards(self._kernels, self._parallel, product)
        after = self._after.for_rows(batch.adapters) if self._after else None
        return Branch(product, self._scale, after, self._stream_scale)


class Decoder:
    """One shard of a model: `embedding`, then the decoder itself, then `head`."""

    def __init__(self, parts: Parts) -> None:
        spec, projection = parts.layout.spec, parts.layout.layer_input_projection
        self.embedding = Embedding(parts)
        self.head = Head(parts, self.embedding)
        self._kernels, self._embedding_scale = parts.kernels, spec.embedding_scale
        self._layer_inputs = LayerInputs(parts, projection) if projection else None
        self._sublayers = []
        for index, layer in enumerate(spec.layers):
            scalar = float(parts.constant(Site("layer_scalar", index))) if layer.has_scalar else 1.0
            *first, last = layer.sublayers
            self._sublayers += [Sublayer(parts, index, each, 1.0) for each in first]
            self._sublayers.append(Sublayer(parts, index, last, scalar))
        self._final_norm = Norm(parts, FINAL_NORM, offset=spec.final_norm_offset)

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """From `embeddings`, [rows, hidden size], which it overwrites, to the head's input."""
        residual, branch = embeddings, None
        if self._embedding_scale != 1:
            residual.mul_(self._embedding_scale)
        if self._layer_inputs:
            batch = dataclasses.replace(batch, layer_inputs=self._layer_inputs(residual, batch))
        for sublayer in self._sublayers:
            branch = sublayer(residual, branch, batch)
        norm = self._final_norm.for_rows(batch.adapters)
        return self._kernels.add_rms_norm(residual, branch, norm, False).values
