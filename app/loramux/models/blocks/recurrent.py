"""The mixers that keep a state of a fixed size for each sequence, in place of keys and values."""

import torch
from torch import Tensor

from loramux.models.batch import Batch
from loramux.models.blocks.linear import Linear
from loramux.models.blocks.mixer_specs import DeltaNetSpec, ShortConvSpec
from loramux.models.blocks.norm import Norm
from loramux.models.blocks.parts import Parts
from loramux.models.spec import Site
from loramux_kernels.operands import SILU, Activations, Product


def _load_conv(parts: Parts, layer: int, widths: list[int]) -> Tensor:
    """[taps, channels], with this shard's share of each of the `widths` that make up the whole."""
    pieces = parts.constant(Site("conv", layer))[:, 0].split_with_sizes(widths)
    return torch.cat(
        [each[parts.layout.parallel.share(len(each))] for each in pieces]
    ).T.contiguous()


class DeltaNet:
    is_divided = True

    def __init__(self, parts: Parts, layer: int, spec: DeltaNetSpec) -> None:
        projections, parallel, heads = parts.layout.layers[layer], parts.layout.parallel, spec.heads
        self._kernels, self._layer = parts.kernels, layer
        self._heads = heads._replace(
            num_key_heads=heads.num_key_heads // parallel.size,
            num_value_heads=heads.num_value_heads // parallel.size,
        )
        self._qkv = Linear(parts, projections["qkv"])
        self._gates = Linear(parts, projections["gates"])
        self._output = Linear(parts, projections["output"])
        self._conv = _load_conv(parts, layer, list(spec.widths.values()))
        own_heads = parallel.share(heads.num_value_heads)
        log_rates, biases = (
            parts.constant(Site(name, layer), own_heads) for name in ("A_log", "dt_bias")
        )
        self._rates = torch.stack([-log_rates.exp(), biases])
        self._norm = Norm(parts, Site("gated_norm", layer), offset=0.0)
        self.takes_fp8 = self._qkv.weight.takes_fp8

    def __call__(self, x: Activations, batch: Batch) -> Product:
        assert batch.sequences is not None
        kernels, heads, adapters = self._kernels, self._heads, batch.adapters
        state, tiles = batch.states[self._layer], batch.sequences
        last_inputs = state.skip(heads.num_value_heads)
        qkv = kernels.causal_conv(self._qkv(x, adapters), self._conv, False, last_inputs, tiles)
        gates = self._gates(x, adapters)
        recalled = kernels.delta_rule(qkv, gates, self._rates, heads, state, tiles)
        norm = self._norm.for_rows(adapters)
        gated = kernels.gate_heads(recalled, norm, gates, SILU, 0, heads.value_dim)
        return self._output(Activations(gated), adapters)


class ShortConv:
    is_divided = True

    def __init__(self, parts: Parts, layer: int, spec: ShortConvSpec) -> None:
        self._kernels, self._layer = parts.kernels, layer
        self._input = Linear(parts, parts.layout.layers[layer]["input"])
        self._output = Linear(parts, parts.layout.layers[layer]["output"])
        self._conv = _load_conv(parts, layer, [spec.width])
        self.takes_fp8 = self._input.weight.takes_fp8

    def __call__(self, x: Activations, batch: Batch) -> Product:
        assert batch.sequences is not None
        inputs, state = self._input(x, batch.adapters), batch.states[self._layer]
        mixed = self._kernels.causal_conv(inputs, self._conv, True, state, batch.sequences)
        return self._output(Activations(mixed), batch.adapters)
