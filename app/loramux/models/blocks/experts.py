"""A mixture of experts, with LoRA on the router and on each expert."""

import dataclasses

import torch
from torch import Tensor

from loramux.models.batch import AdapterBatch, Batch
from loramux.models.blocks.linear import Adaptable, Linear, Parts, Projected
from loramux.models.layout import LayerLayout, Projection
from loramux_kernels.tiles import NO_EXPERT, LoraTiles, Tiles

_LORA_PROGRAMS = 256


class _ExpertLinear(Adaptable):
    """One projection of every expert, on rows that are ordered by expert and then by adapter."""

    def __init__(self, parts: Parts, projection: Projection) -> None:
        super().__init__(parts, projection)
        experts = range(projection.num_experts)
        self._weights = torch.stack([parts.read_weight(projection, expert) for expert in experts])

    def __call__(self, x: Tensor, tiles: Tiles, adapters: AdapterBatch | None) -> Projected:
        if adapters is None:
            return Projected(self._kernels.grouped_gemm(x, self._weights, tiles))
        delta = self.start_delta(x, adapters)
        return self.finish(self._kernels.grouped_gemm(x, self._weights, tiles), delta)


class MixtureOfExperts:
    """Each token is copied once for each expert that it chooses. Every shard has a part of each."""

    def __init__(self, parts: Parts, layout: LayerLayout) -> None:
        assert layout.router is not None
        self._spec = parts.layout.spec
        self._kernels = parts.kernels
        self._router = Linear(parts, layout.router)
        self._gate_up = _ExpertLinear(parts, layout.gate_up)
        self._down = _ExpertLinear(parts, layout.down)

    def __call__(self, x: Tensor, batch: Batch) -> Projected:
        num_chosen, adapters = self._spec.experts_per_token, batch.adapters
        shares, experts = self._route(x, adapters)
        keys, num_slots = experts.int(), 1
        if adapters:
            num_slots = len(adapters.paged.descriptors)
            keys = torch.add(adapters.slots[:, None], keys, alpha=num_slots)
        # A graph's padding rows hold leftovers, which differ from shard to shard. Routed by those,
        # they would shift the real rows differently on each, and the shards' sums would mix tokens.
        keys.masked_fill_(batch.places.is_padding[:, None], NO_EXPERT)
        keys, order = keys.flatten().sort(stable=True)
        tiles = self._expert_tiles(keys, num_slots)
        adapters = adapters and self._regroup(adapters, keys, num_slots)

        gate_up = self._gate_up(x[order // num_chosen], tiles, adapters)
        outputs = self._down(self._kernels.silu_and_multiply(*gate_up), tiles, adapters).summed()
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs)
        return Projected(torch.bmm(shares[:, None], by_token.view(len(x), num_chosen, -1))[:, 0])

    def _route(self, x: Tensor, adapters: AdapterBatch | None) -> tuple[Tensor, Tensor]:
        """Each token's experts, [rows, experts per token], and their shares of its output."""
        logits, num_chosen = self._router(x, adapters).summed(), self._spec.experts_per_token
        if self._spec.normalize_routing:
            logits, experts = logits.topk(num_chosen, sorted=False)
            return logits.softmax(1), experts
        shares, experts = logits.softmax(1, dtype=torch.float32).topk(num_chosen, sorted=False)
        return shares.to(x.dtype), experts

    def _expert_tiles(self, keys: Tensor, num_slots: int) -> Tiles:
        num_experts = self._spec.num_experts
        height = 16 if len(keys) <= 16 * num_experts else 64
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
