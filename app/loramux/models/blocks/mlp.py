"""The dense feed-forward block."""

from loramux.models.batch import Batch
from loramux.models.blocks.linear import Linear
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.specs import MlpSpec
from loramux_kernels.operands import Activations, Product


class Mlp:
    is_divided = True

    def __init__(self, parts: Parts, layer: int, spec: MlpSpec) -> None:
        self._activation = spec.activation
        self._gate_up = Linear(parts, parts.layout.layers[layer]["gate_up"])
        self._down = Linear(parts, parts.layout.layers[layer]["down"])
        self.takes_fp8 = self._gate_up.weight.takes_fp8

    def __call__(self, x: Activations, batch: Batch) -> Product:
        gated = self._gate_up.gated(x, batch.adapters, self._activation)
        return self._down(gated, batch.adapters)
