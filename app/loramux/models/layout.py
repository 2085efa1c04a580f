"""Which part of each weight a shard holds, and which adapter entry goes with it.

Loading the base, packing an adapter and launching kernels all read this one description.
"""

from dataclasses import dataclass
from typing import NamedTuple

from loramux.errors import SettingsError
from loramux.models.blocks.mixer_specs import AttentionSpec
from loramux.models.blocks.specs import LinearSpec, Split
from loramux.models.pages import KvShape, PageLayout
from loramux.models.parallel import TensorParallel
from loramux.models.spec import EMBEDDING, HEAD, LAYER_INPUT_PROJECTION, ModelSpec, Site

MAX_MEDUSA_HEADS, MAX_MEDUSA_BLOCKS = 8, 4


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


class Heads(NamedTuple):
    """One shard's part of an attention layer."""

    num_heads: int
    num_kv_heads: int
    head_dim: int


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
        self.heads: dict[int, Heads] = {}
        """By layer."""
        kv, states = {}, {}
        for index, mixer in enumerate(layer.mixer for layer in spec.layers):
            if isinstance(mixer, AttentionSpec):
                num_heads = mixer.num_heads // parallel.size
                num_kv_heads = max(mixer.num_kv_heads // parallel.size, 1)
                self.heads[index] = Heads(num_heads, num_kv_heads, mixer.head_dim)
                if mixer.kv_layer is None:
                    kv[index] = KvShape(mixer.window, num_kv_heads, mixer.head_dim)
            else:
                states[index] = mixer.state(parallel.size)
        self.page = PageLayout(kv, states, fp8_kv)
        self.vocabulary = parallel.share(spec.vocab_size)
        self.num_entries = 0
        self._slices: dict[Site, tuple[Projection, int]] = {}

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
        outer = spec.linear(LAYER_INPUT_PROJECTION)
        self.layer_input_projection = self._add(outer) if outer else None
        self.norm_entries = {site: self._take_entry() for site in spec.norm_sites()}
        self.table_entries = {site: self._take_entry() for site in (EMBEDDING, HEAD)}
        self.token_row_entries = {site: self._take_entry() for site in (EMBEDDING, HEAD)}
        self.head_bias_entry = self._take_entry()
        self.score_entry = self._take_entry()
        self.medusa_entries = [
            self._take_entry(2 * MAX_MEDUSA_HEADS) for _ in range(MAX_MEDUSA_BLOCKS + 1)
        ]
        """For each block, then the vocabulary: head k's matrix is 2k on, and all biases 1 on."""

    def find_slice(self, site: Site) -> tuple[Projection, int]:
        """A linear layer's projection, and its index there."""
        return self._slices[site._replace(expert=0) if site.expert else site]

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
        for index, site in enumerate(projection.sites):
            self._slices[site._replace(expert=0 if linear.num_experts else None)] = (
                projection,
                index,
            )
        return projection

    def _share(self, width: int, head_dim: int) -> slice:
        if not head_dim:
            return self.parallel.share(width)
        # With fewer heads than shards, neighbouring shards hold the same one.
        num_heads, size = width // head_dim, self.parallel.size
        first = self.parallel.tp_rank * num_heads // size
        return slice(first * head_dim, (first + max(num_heads // size, 1)) * head_dim)

    def _take_entry(self, count: int = 1) -> int:
        self.num_entries += count
        return self.num_entries - count


def shard_counts(spec: ModelSpec) -> list[int]:
    """The values of `tensor_parallel` that divide a model's attention heads."""
    mixers = {layer.mixer for layer in spec.layers}
    counts = range(1, spec.attention[0].num_heads + 1)
    return [count for count in counts if all(mixer.divides_among(count) for mixer in mixers)]


def _check_divisible(spec: ModelSpec, size: int) -> None:
    for layer in spec.layers:
        if not layer.mixer.divides_among(size):
            raise SettingsError(
                f"tensor_parallel={size} does not divide this model's "
                f"{layer.mixer.describe_heads()}. These do: {shard_counts(spec)}",
                "tensor_parallel",
            )
