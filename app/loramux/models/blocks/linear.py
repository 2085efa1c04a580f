"""A linear layer with its adapters. LoRA runs beside the base product, whatever its format."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from loramux.models.batch import AdapterBatch
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.specs import Split
from loramux.models.formats.weight import Weight
from loramux.models.layout import Projection, length
from loramux.models.parallel import TensorParallel
from loramux_kernels.interface import Kernels
from loramux_kernels.operands import Activation, Activations, Product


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
        paged, tiles, entry = adapters.paged, adapters.tiles, self.projection.entry
        with self._beside():
            a_output = self._shrink(x, adapters)
            return self._kernels.lora_expand(a_output, paged, tiles, entry, self._lora_widths)

    def finish(self, product: Product, delta: Tensor) -> Product:
        """Join the two branches. The next kernel adds them as it reads."""
        self._wait()
        if self.projection.shards_lora and self.projection.split is Split.ROW:
            base = self._kernels.finish_product(product)
            base[:, self.projection.lora_outputs[0]] += delta
            return Product(base)
        return product._replace(delta=delta)

    def _beside(self) -> AbstractContextManager[object]:
        """What is launched in it runs beside the base product, until `_wait`."""
        if self._stream is None:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self._stream)

    def _wait(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _shrink(self, x: Tensor, adapters: AdapterBatch) -> Tensor:
        paged, tiles, entry = adapters.paged, adapters.tiles, self.projection.entry
        a_output = self._kernels.lora_shrink(x, paged, tiles, entry, len(self._lora_widths))
        return self._join_shards(a_output.sum(0))[None] if self.projection.shards_lora else a_output

    def _join_shards(self, a_output: Tensor) -> Tensor:
        """Complete A @ x, [rows, slices, ranks], from the part that each shard computed."""
        if self.projection.split is Split.ROW:
            return self._parallel.all_reduce(a_output)
        max_lora_rank = a_output.shape[2]
        dealt = self._parallel.all_gather(a_output[..., : -(-max_lora_rank // self._parallel.size)])
        return dealt.permute(1, 2, 3, 0).flatten(2)[..., :max_lora_rank].contiguous()


def load_bias(parts: Parts, projection: Projection, expert: int | None = None) -> Tensor | None:
    """This shard's part. Of a row layer's shards, which are summed, only the first has any."""
    is_added_elsewhere = projection.split is Split.ROW and parts.layout.parallel.tp_rank > 0
    if not projection.has_bias or is_added_elsewhere:
        return None
    slices = zip(projection.sites, projection.outputs, strict=True)
    read = parts.checkpoint.read
    biases = [read(site._replace(expert=expert), "bias", rows) for site, rows in slices]
    return parts.place(torch.cat(biases))


def sum_shards(kernels: Kernels, parallel: TensorParallel, product: Product) -> Product:
    """Complete a row layer's product."""
    if parallel.size == 1:
        return product
    return Product(parallel.all_reduce(kernels.finish_product(product)))


class Linear(Adaptable):
    """y = gain * (W x + B A x) + bias, with each row's own gain, bias, A and B.

    A row layer returns this shard's term of the sum, so its LoRA adds no collective.
    """

    def __init__(self, parts: Parts, projection: Projection, weight: Weight | None = None) -> None:
        super().__init__(parts, projection)
        self.weight = weight or parts.load_weight(projection)
        self._bias = load_bias(parts, projection)
        self._zeros = torch.zeros(self.weight.num_outputs, dtype=parts.dtype, device=parts.device)

    def __call__(
        self, x: Activations, adapters: AdapterBatch | None, product: Product | None = None
    ) -> Product:
        """`x` is [rows, inputs]. `product` is W x, if the caller has its own."""
        if adapters is None:
            return self.weight.multiply(x)._replace(bias=self._bias)
        delta = self.start_delta(x.values, adapters)
        product = self.finish(product or self.weight.multiply(x), delta)
        if adapters.has_vectors:
            product = product._replace(delta=self._join_vectors(product, adapters))
        return product._replace(bias=self._bias)

    def gated(
        self, x: Activations, adapters: AdapterBatch | None, activation: Activation
    ) -> Activations:
        """activation(gate) * up, where those are its two slices."""
        kernels = self._kernels
        if adapters is None or adapters.has_vectors or len(x.values) < kernels.GATED_EXPAND_ROWS:
            return kernels.activate_and_multiply(self(x, adapters), activation)
        with self._beside():
            a_output = self._shrink(x.values, adapters)
        product = self.weight.multiply(x)._replace(bias=self._bias)
        self._wait()
        paged, tiles, entry = adapters.paged, adapters.tiles, self.projection.entry
        return kernels.expand_and_activate(product, a_output, paged, tiles, entry, activation)

    def _join_vectors(self, product: Product, adapters: AdapterBatch) -> Tensor:
        """The delta with what gains and biases add. For a row without them it is unchanged."""
        added = self._vectors(adapters, self.projection.bias_entry, self._bias)
        if self._bias is not None:
            added -= self._bias
        gains = self._vectors(adapters, self.projection.gain_entry, None)  # stored less 1
        added.addcmul_(self._kernels.finish_product(product), gains)
        return added if product.delta is None else added.add_(product.delta)

    def _vectors(self, adapters: AdapterBatch, entry: int, default: Tensor | None) -> Tensor:
        default = self._zeros if default is None else default
        return self._kernels.adapter_rows(default, adapters.paged, adapters.slots, entry, None)
