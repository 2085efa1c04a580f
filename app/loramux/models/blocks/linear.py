"""The two kinds of layer that hold weights, linear and norm, each with its adapters."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.models.batch import AdapterBatch
from loramux.models.checkpoint import Checkpoint
from loramux.models.layout import Projection, ShardLayout, Split, length
from loramux.models.spec import Site
from loramux_kernels.interface import Kernels


@dataclass(frozen=True)
class Parts:
    """What a shard's layers are built from."""

    checkpoint: Checkpoint
    layout: ShardLayout
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    side_stream: torch.cuda.Stream | None
    """Runs the LoRA kernels beside the base product, and prefill attention beside decode's."""

    def place(self, tensor: Tensor) -> Tensor:
        """Copy a tensor out of the checkpoint, whose file may be mapped and may change."""
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def read_weight(self, projection: Projection, expert: int | None = None) -> Tensor:
        """This shard's part of a projection's slices, stacked."""
        slices = [
            self.checkpoint.read(site._replace(expert=expert), "weight", rows, projection.inputs)
            for site, rows in zip(projection.sites, projection.outputs, strict=True)
        ]
        return torch.cat([part.to(self.device, self.dtype) for part in slices])


class Projected(NamedTuple):
    """A projection's result, base + delta, left apart for the next kernel to add as it reads."""

    base: Tensor
    delta: Tensor | None = None

    def summed(self) -> Tensor:
        return self.base if self.delta is None else self.base.add_(self.delta)


class Adaptable:
    """A projection with LoRA. Subclasses supply the base product."""

    def __init__(self, parts: Parts, projection: Projection) -> None:
        self.projection = projection
        self._kernels = parts.kernels
        self._parallel = parts.layout.parallel
        self._lora_widths = tuple(length(rows) for rows in projection.lora_outputs)
        # A group's collectives must run in one order, so those of full sharding stay in line.
        self._stream = None if projection.shards_lora else parts.side_stream

    def start_delta(self, x: Tensor, adapters: AdapterBatch) -> Tensor:
        """Launch B @ A @ x. The result may be read only after `finish`."""
        if self._stream is None:
            return self._delta(x, adapters)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            return self._delta(x, adapters)

    def finish(self, base: Tensor, delta: Tensor) -> Projected:
        """Join the two branches."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
        if self.projection.shards_lora and self.projection.split is Split.ROW:
            base[:, self.projection.lora_outputs[0]] += delta
            return Projected(base)
        return Projected(base, delta)

    def _delta(self, x: Tensor, adapters: AdapterBatch) -> Tensor:
        paged, tiles, entry = adapters.paged, adapters.tiles, self.projection.entry
        a_output = self._kernels.lora_shrink(x, paged, tiles, entry, len(self._lora_widths))
        if self.projection.shards_lora:
            a_output = self._join_shards(a_output.sum(0))[None]
        return self._kernels.lora_expand(a_output, paged, tiles, entry, self._lora_widths)

    def _join_shards(self, a_output: Tensor) -> Tensor:
        """Complete A @ x, [rows, slices, ranks], from the part that each shard computed."""
        if self.projection.split is Split.ROW:
            return self._parallel.all_reduce(a_output)
        max_lora_rank = a_output.shape[2]
        dealt = self._parallel.all_gather(a_output[..., : -(-max_lora_rank // self._parallel.size)])
        return dealt.permute(1, 2, 3, 0).flatten(2)[..., :max_lora_rank].contiguous()


class Linear(Adaptable):
    """y = gain * (W x + b) + shift + B A x, with each row's own gain, shift, A and B.

    A row layer returns this shard's term of the sum, so its LoRA adds no collective.
    """

    def __init__(self, parts: Parts, projection: Projection, weight: Tensor | None = None) -> None:
        super().__init__(parts, projection)
        self.weight = parts.read_weight(projection) if weight is None else weight
        self.bias = None
        holds_bias = projection.split is not Split.ROW or self._parallel.tp_rank == 0
        if projection.sites[0].name in parts.layout.spec.biased and holds_bias:
            slices = zip(projection.sites, projection.outputs, strict=True)
            biases = [parts.checkpoint.read(site, "bias", rows) for site, rows in slices]
            self.bias = parts.place(torch.cat(biases))
        self._zeros = self.weight.new_zeros(len(self.weight))

    def __call__(
        self, x: Tensor, adapters: AdapterBatch | None, product: Tensor | None = None
    ) -> Projected:
        """`x` is [rows, inputs]. `product` is W x + b, if the caller has its own."""
        if adapters is None:
            return Projected(self._multiply(x))
        delta = self.start_delta(x, adapters)
        base = self._multiply(x) if product is None else product
        if adapters.has_vectors:
            # Stored less 1, since a 16-bit float near 1 would lose most of what was trained.
            base.addcmul_(base, self._vectors(adapters, self.projection.gain_entry))
            base.add_(self._vectors(adapters, self.projection.shift_entry))
        return self.finish(base, delta)

    def _multiply(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self.weight, self.bias)

    def _vectors(self, adapters: AdapterBatch, entry: int) -> Tensor:
        return self._kernels.adapter_rows(self._zeros, adapters.paged, adapters.slots, entry, None)


class Norm:
    """An RMSNorm whose weight an adapter may replace."""

    def __init__(self, parts: Parts, site: Site) -> None:
        self._kernels = parts.kernels
        self._spec = parts.layout.spec
        self._weight = parts.place(parts.checkpoint.read(site))
        self._entry = parts.layout.norm_entries[site]

    def weight(self, adapters: AdapterBatch | None) -> Tensor:
        """[width], or [rows, width] when the rows may differ."""
        if adapters is None or not adapters.has_vectors:
            return self._weight
        paged, slots = adapters.paged, adapters.slots
        return self._kernels.adapter_rows(self._weight, paged, slots, self._entry, None)

    def __call__(
        self, residual: Tensor, branch: Projected | None, adapters: AdapterBatch | None
    ) -> Tensor:
        """Add `branch` to `residual` in place, and return the normalised sum."""
        base, delta = branch or (None, None)
        scale, eps = self._spec.residual_scale, self._spec.norm_eps
        return self._kernels.add_rms_norm(residual, base, delta, scale, self.weight(adapters), eps)
