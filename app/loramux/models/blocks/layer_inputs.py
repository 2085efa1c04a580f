"""Per-layer embeddings: each layer gets a short vector of its own for each token."""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.models.batch import Batch
from loramux.models.blocks.linear import Linear
from loramux.models.blocks.norm import Norm
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.specs import LayerInputSpec
from loramux.models.blocks.vocabulary import Table
from loramux.models.layout import Projection
from loramux.models.spec import LAYER_INPUT_NORM, LAYER_INPUT_TABLE
from loramux_kernels.operands import Activations, Product


class LayerInputs:
    """Makes every layer's, from a table and from the main embedding."""

    def __init__(self, parts: Parts, projection: Projection) -> None:
        self._kernels, self._spec = parts.kernels, parts.layout.spec
        self._table = Table(parts, LAYER_INPUT_TABLE)
        self._projection = Linear(parts, projection)
        self._norm = Norm(parts, LAYER_INPUT_NORM)

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """Returns [layers, rows, width]."""
        width, places = self._spec.layer_input_width, batch.places
        token_ids = self._table.read_as(batch.token_ids[places.batch_slots, places.positions])
        looked_up = self._table(token_ids).unflatten(1, (-1, width))

        product = self._projection(Activations(embeddings), batch.adapters)
        projected = self._kernels.finish_product(product).unflatten(1, (-1, width)).float()
        weight, eps, _ = self._norm.for_rows(batch.adapters)
        # The model divides by sqrt(hidden size) first, which only its epsilon notices.
        normed = functional.rms_norm(projected, (width,), eps=eps * self._spec.hidden_size)
        total = torch.add(normed * weight[..., None, :], looked_up, alpha=width**0.5)
        return total.mul_(0.5**0.5).to(embeddings.dtype).transpose(0, 1).contiguous()


class LayerInput:
    """The block that brings one layer's into the residual stream. Every shard runs all of it."""

    is_divided = False

    def __init__(self, parts: Parts, layer: int, spec: LayerInputSpec) -> None:
        self._kernels, self._layer, self._spec = parts.kernels, layer, spec
        self._gate = Linear(parts, parts.layout.layers[layer]["input_gate"])
        self._projection = Linear(parts, parts.layout.layers[layer]["input_projection"])
        self.takes_fp8 = self._gate.weight.takes_fp8

    def __call__(self, x: Activations, batch: Batch) -> Product:
        assert batch.layer_inputs is not None
        spec, own = self._spec, batch.layer_inputs[self._layer, :, None]
        gates = self._gate(x, batch.adapters)
        gated = self._kernels.gate_heads(own, None, gates, spec.activation, 0, spec.width)
        return self._projection(Activations(gated), batch.adapters)
