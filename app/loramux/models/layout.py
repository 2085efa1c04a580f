"""Which part of each weight a shard holds, and which adapter entry goes with it.

Loading the base, packing an adapter and launching kernels all read this one description.
"""

from dataclasses import dataclass

from loramux.errors import SettingsError
from loramux.models.blocks.specs import LinearSpec, Split
from loramux.models.pages import PageLayout
from loramux.models.parallel import TensorParallel
from loramux.models.spec import EMBEDDING, HEAD, ModelSpec, Site


@dataclass(frozen=True, kw_only=True)
class Projection:
    """Linear layers that read one input and run as one product, such as q, k and v: its slices."""

    sites: tuple[Site, ...]
    split: Split
    num_experts: int
    has_bias: bool
    inputs: slice
    outputs: tuple[slice, ...]
    """For each slice, the rows of the base weight that this shard holds."""
    shards_lora: bool
    """S-LoRA's scheme: a column layer also splits A by rank, and a row layer B by output."""
    lora_ranks: slice
    """The rows of A that this shard holds."""
    lora_outputs: tuple[slice, ...]
    """For each slice, the rows of B that this shard holds."""
    entry: int
    """The first of its adapter entries: A and B for each expert and slice, a gain, a bias."""

    @property
    def gain_entry(self) -> int:
        return self.entry + 2 * len(self.sites) * max(self.num_experts, 1)

    @property
    def bias_entry(self) -> int:
        return self.gain_entry + 1

    def a_entry(self, slice_index: int, expert: int | None) -> int:
        """The entry of one A; its B is the next."""
        return self.entry + 2 * ((expert or 0) * len(self.sites) + slice_index)


def length(part: slice) -> int:
    return int(part.stop - part.start)


class ShardLayout:
    """One shard's view of the model."""

    def __init__(
        self,
        spec: ModelSpec,
        parallel: TensorParallel,
        full_lora_sharding: bool = False,
        fp8_kv: bool = False,
    ) -> None:
        _check_divisible(spec, parallel.size)
        self.spec = spec
        self.parallel = parallel
        self.shards_lora = full_lora_sharding and parallel.size > 1
        # One pool page holds every layer's KV, so all layers must have the same heads.
        ((num_heads, num_kv_heads, self.head_dim),) = {
            (layer.mixer.num_heads, layer.mixer.num_kv_heads, layer.mixer.head_dim)
            for layer in spec.layers
        }
        self.num_heads = num_heads // parallel.size
        self.num_kv_heads = max(num_kv_heads // parallel.size, 1)
        self.page = PageLayout(spec.num_layers, self.num_kv_heads, self.head_dim, fp8_kv)
        self.vocabulary = parallel.share(spec.vocab_size)
        self.num_entries = 0
        self.slices: dict[Site, tuple[Projection, int]] = {}
        """For each linear layer (with its expert left out), its projection and its index there."""

        self.layers = [
            {name: self._add(linear, index) for name, linear in layer.linears.items()}
            for index, layer in enumerate(spec.layers)
        ]
        vocab_size, hidden_size = spec.vocab_size, spec.hidden_size
        self.head = self._add(LinearSpec({HEAD.name: vocab_size}, hidden_size, Split.COLUMN))
        # An adapter's change to the embedding is applied whole, after the base's shards are summed.
        self.embedding = self._add(
            LinearSpec({EMBEDDING.name: hidden_size}, vocab_size, Split.NONE)
        )
        self.norm_entries = {site: self._take_entry() for site in spec.norm_sites()}
        self.table_entries = {site: self._take_entry() for site in (EMBEDDING, HEAD)}
        self.token_row_entries = {site: self._take_entry() for site in (EMBEDDING, HEAD)}
        self.head_bias_entry = self._take_entry()

    def _add(self, linear: LinearSpec, layer: int | None = None) -> Projection:
        parallel, split = self.parallel, linear.split

        def held(width: int, is_split: bool) -> slice:
            return self._share(width, linear.head_dim) if is_split else slice(0, width)

        outputs = tuple(held(width, split is Split.COLUMN) for width in linear.outputs.values())
        shards_lora = self.shards_lora and split is not Split.NONE
        lora_ranks, lora_outputs = slice(None), outputs
        if shards_lora and split is Split.COLUMN:
            # Dealt out in turn, so that any rank divides as evenly as it can.
            lora_ranks = slice(parallel.tp_rank, None, parallel.size)
        elif shards_lora:
            lora_outputs = tuple(map(parallel.share, linear.outputs.values()))
        projection = Projection(
            sites=tuple(Site(name, layer) for name in linear.outputs),
            split=split,
            num_experts=linear.num_experts,
            has_bias=linear.has_bias,
            inputs=held(linear.num_inputs, split is Split.ROW),
            outputs=outputs,
            shards_lora=shards_lora,
            lora_ranks=lora_ranks,
            lora_outputs=lora_outputs,
            entry=self.num_entries,
        )
        self.num_entries = projection.bias_entry + 1
        self.slices |= {site: (projection, index) for index, site in enumerate(projection.sites)}
        return projection

    def _share(self, width: int, head_dim: int) -> slice:
        if not head_dim:
            return self.parallel.share(width)
        # With fewer heads than shards, neighbouring shards hold the same one.
        num_heads, size = width // head_dim, self.parallel.size
        first = self.parallel.tp_rank * num_heads // size
        return slice(first * head_dim, (first + max(num_heads // size, 1)) * head_dim)

    def _take_entry(self) -> int:
        self.num_entries += 1
        return self.num_entries - 1


def shard_counts(spec: ModelSpec) -> list[int]:
    """The values of `tensor_parallel` that divide a model's attention heads."""
    mixer = spec.layers[0].mixer
    return [
        count
        for count in range(1, mixer.num_heads + 1)
        if mixer.num_heads % count == 0
        and (mixer.num_kv_heads % count == 0 or count % mixer.num_kv_heads == 0)
    ]


def _check_divisible(spec: ModelSpec, size: int) -> None:
    if size not in shard_counts(spec):
        mixer = spec.layers[0].mixer
        raise SettingsError(
            f"tensor_parallel={size} does not divide this model's {mixer.num_heads} attention "
            f"heads and {mixer.num_kv_heads} KV heads. These do: {shard_counts(spec)}",
            "tensor_parallel",
        )
