"""The dense feed-forward block."""

from loramux.models.batch import Batch
from loramux.models.blocks.linear import Linear
from loramux.models.blocks.parts import Parts
from loramux_kernels.operands import Activations, Product


class Mlp:
    def __init__(self, parts: Parts, layer: int) -> None:
        self._kernels = parts.kernels
        self._gate_up = Linear(parts, parts.layout.layers[layer]["gate_up"])
        self._down = Linear(parts, parts.layout.layers[layer]["down"])
        self.takes_fp8 = self._gate_up.weight.takes_fp8

    def __call__(self, x: Activations, batch: Batch) -> Product:
        gate_up = self._gate_up(x, batch.adapters)
        gated = self._kernels.silu_and_multiply(gate_up)
        return self._down(gated, batch.adapters)
