"""A mixture of experts, with LoRA on the router and on each expert."""

import dataclasses

import torch
from torch import Tensor

from loramux.models.batch import AdapterBatch, Batch
from loramux.models.blocks.linear import Adaptable, Linear, load_bias
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.specs import ExpertsSpec
from loramux.models.formats.weight import ExpertRows
from loramux.models.layout import Projection
from loramux.models.spec import Site
from loramux_kernels.operands import Activations, Product
from loramux_kernels.tiles import NO_EXPERT, LoraTiles, Tiles

_LORA_PROGRAMS = 256


class _ExpertLinear(Adaptable):
    """One projection of every expert, on rows that are ordered by expert and then by adapter."""

    def __init__(self, parts: Parts, projection: Projection) -> None:
        super().__init__(parts, projection)
        self.weight = parts.load_weight(projection)
        biases = [load_bias(parts, projection, expert) for expert in range(projection.num_experts)]
        held = [bias for bias in biases if bias is not None]
        self._biases = torch.stack(held) if held else None

    def __call__(self, x: Activations, rows: ExpertRows, adapters: AdapterBatch | None) -> Product:
        if adapters is None:
            return self._multiply(x, rows)
        delta = self.start_delta(x.values, adapters)
        return self.finish(self._multiply(x, rows), delta)

    def _multiply(self, x: Activations, rows: ExpertRows) -> Product:
        base, biases = self.weight.multiply_experts(x, rows), self._biases
        return Product(base, bias=biases, bias_rows=None if biases is None else rows.experts)


class MixtureOfExperts:
    """Each token is copied once for each expert that it chooses. Every shard has a part of each."""

    is_divided = True
    takes_fp8 = False  # the rows are rounded once they have been copied

    def __init__(self, parts: Parts, layer: int, spec: ExpertsSpec) -> None:
        self._spec, self._kernels = spec, parts.kernels
        projections = parts.layout.layers[layer]
        self._router = Linear(parts, projections["router"])
        self._gate_up = _ExpertLinear(parts, projections["experts.gate_up"])
        self._down = _ExpertLinear(parts, projections["experts.down"])
        self._share_scales = None
        if spec.scales_shares:
            self._share_scales = parts.place(parts.constant(Site("per_expert_scale", layer)))

    def __call__(
        self, x: Activations, batch: Batch, routed_by: Activations | None = None
    ) -> Product:
        num_chosen, adapters = self._spec.experts_per_token, batch.adapters
        shares, experts = self._route(routed_by or x, adapters)
        if self._share_scales is not None:
            shares = shares * self._share_scales[experts]
        keys, num_slots = experts.int(), 1
        if adapters:
            num_slots = len(adapters.paged.descriptors)
            keys = torch.add(adapters.slots[:, None], keys, alpha=num_slots)
        # A graph's padding rows hold leftovers, which differ from shard to shard. Routed by those,
        # they would shift the real rows differently on each, and the shards' sums would mix tokens.
        keys.masked_fill_(batch.places.is_padding[:, None], NO_EXPERT)
        keys, order = keys.flatten().sort(stable=True)
        rows = ExpertRows(
            self._expert_tiles(keys, num_slots), keys, num_slots, self._spec.num_experts
        )
        adapters = adapters and self._regroup(adapters, keys, num_slots)

        gate_up = self._gate_up(Activations(x.values[order // num_chosen]), rows, adapters)
        gated = self._kernels.activate_and_multiply(gate_up, self._spec.activation)
        outputs = self._down(gated, rows, adapters)
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), device=order.device)
        return Product(self._kernels.combine_experts(outputs, places.view(-1, num_chosen), shares))

    def _route(self, x: Activations, adapters: AdapterBatch | None) -> tuple[Tensor, Tensor]:
        """Each token's experts, [rows, experts per token], and their shares of its output."""
        logits = self._kernels.finish_product(self._router(x, adapters))
        num_chosen = self._spec.experts_per_token
        if self._spec.normalizes_shares:
            logits, experts = logits.topk(num_chosen, sorted=False)
            return logits.softmax(1), experts
        shares, experts = logits.softmax(1, dtype=torch.float32).topk(num_chosen, sorted=False)
        return shares.to(logits.dtype), experts

    def _expert_tiles(self, keys: Tensor, num_slots: int) -> Tiles:
        num_experts = self._spec.num_experts
        # Most experts' rows should fit one tile, since each tile reads its expert's weights.
        height = next((rows for rows in (16, 32) if 3 * len(keys) <= 2 * rows * num_experts), 64)
        num_programs = num_experts + len(keys) // height
        return self._kernels.routed_tiles(keys, num_slots, False, height, num_programs)

    def _regroup(self, adapters: AdapterBatch, keys: Tensor, num_slots: int) -> AdapterBatch:
        """The LoRA work list for the rows as they are now sorted: by expert, then by adapter.

        `slots` keeps its old order. Only DoRA gains and biases read it, and experts have neither.
        """
        height = adapters.tiles.expand.max_rows
        tiles = self._kernels.routed_tiles(keys, num_slots, True, height, _LORA_PROGRAMS)
        work = LoraTiles(tiles, tiles, adapters.tiles.max_lora_rank)
        return dataclasses.replace(adapters, tiles=work)
