"""A model as a list of block specs, and the address of each of its weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.models.blocks.layer_spec import LayerSpec
from loramux.models.blocks.mixer_specs import AttentionSpec
from loramux.models.blocks.specs import ExpertsSpec, LinearSpec, Split


class Site(NamedTuple):
    """One module of the model, whatever a checkpoint or an adapter calls it."""

    name: str
    layer: int | None = None
    expert: int | None = None

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"layers.{self.layer}."
        expert = "" if self.expert is None else f"experts.{self.expert}."
        return layer + expert + self.name


EMBEDDING = Site("embed_tokens")
FINAL_NORM = Site("norm")
HEAD = Site("lm_head")
# With per-layer embeddings: their table, and what each layer also gets of the main embedding.
LAYER_INPUT_TABLE = Site("embed_tokens_per_layer")
LAYER_INPUT_PROJECTION = Site("per_layer_model_projection")
LAYER_INPUT_NORM = Site("per_layer_projection_norm")

Rows = slice | Tensor
"""Some rows of a matrix."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Everything in a model's config that changes its answers."""

    model_type: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    norm_eps: float
    tied_head: bool
    checkpoint_dtype: str
    norm_offset: float = 0.0
    """1 if the norms multiply by 1 + weight."""
    final_norm_offset: float = 0.0
    norm_after_eps: float | None = None
    """For the norms after a block, if it is not `norm_eps`."""
    read_as: Mapping[int, int] = field(default_factory=dict)
    """Tokens that are embedded as others: placeholders for images and sound, as padding."""
    normalizes_lookup: bool = False
    lookup_scale: float = 1.0
    """On a token's embedding. A prompt of embeddings has had it, unlike `embedding_scale`."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    pad_token_id: int | None = None
    """Classifiers pass over it at the end of a prompt."""

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def intermediate_size(self) -> int:
        """The width of the widest MLP, or of one expert."""
        return max(layer.feed_forward.width for layer in self.layers)

    @cached_property
    def experts(self) -> ExpertsSpec | None:
        """Those of the layers that have any."""
        blocks = (getattr(each.feed_forward, "experts", each.feed_forward) for each in self.layers)
        return next((block for block in blocks if isinstance(block, ExpertsSpec)), None)

    @cached_property
    def attention(self) -> list[AttentionSpec]:
        """Likewise."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def layer_input_width(self) -> int:
        """That of one layer's own embedding; 0 if layers have none."""
        return self.layers[0].layer_input.width if self.layers[0].layer_input else 0

    @property
    def num_experts(self) -> int:
        return self.experts.num_experts if self.experts else 0

    def linear(self, site: Site) -> LinearSpec | None:
        """The product that `site` is a slice of, if it is a linear layer inside the decoder."""
        if site == LAYER_INPUT_PROJECTION and self.layer_input_width:
            outputs = {site.name: self.num_layers * self.layer_input_width}
            return LinearSpec(outputs, self.hidden_size, Split.NONE)
        layer = self._layer(site)
        linear = layer.linear_holding.get((site.name, site.expert is not None)) if layer else None
        return linear if linear and site.expert in (range(linear.num_experts) or [None]) else None

    def has_bias(self, site: Site) -> bool:
        linear = self.linear(site)
        return linear is not None and linear.has_bias

    def is_constant(self, site: Site) -> bool:
        """Whether it is a weight that no adapter may change."""
        layer = self._layer(site)
        return site.name in layer.constants if layer else site == LAYER_INPUT_TABLE

    def is_unused(self, site: Site) -> bool:
        """Whether files may hold it although it never runs."""
        layer = self._layer(site)
        return layer is not None and site.name in layer.mixer.unused()

    def shape(self, site: Site) -> tuple[int, ...] | None:
        """The shape of the weight at `site`, or None if this model has no such module."""
        if linear := self.linear(site):
            return (linear.outputs[site.name], linear.num_inputs)
        layer = self._layer(site)
        if layer is None or site.expert is not None:
            return self._outer_shapes.get(site)
        width = layer.norms.get(site.name)
        return (width,) if width else layer.constants.get(site.name)

    def unstack(self, sites: Sequence[Site]) -> tuple[Rows, ...]:
        """Each site's rows, in a file's one matrix or vector for them all."""
        layer, names = self._layer(sites[0]), tuple(site.name for site in sites)
        heights = tuple((self.shape(site) or [0])[0] for site in sites)
        return _deal_rows(heights, layer.interleavings.get(names, 1) if layer else 1)

    def norm_sites(self) -> Iterator[Site]:
        yield from (site for site, shape in self._outer_shapes.items() if len(shape) == 1)
        for index, layer in enumerate(self.layers):
            yield from (Site(name, index) for name in layer.norms)

    def sites(self) -> Iterator[Site]:
        """Every module that has a weight, a tied head included."""
        yield from (site for site, shape in self._outer_shapes.items() if len(shape) == 2)
        yield from self.norm_sites()
        for index, layer in enumerate(self.layers):
            yield from (Site(name, index) for name in layer.constants)
            for (name, _), linear in layer.linear_holding.items():
                for expert in range(linear.num_experts) or [None]:
                    yield Site(name, index, expert)

    def _layer(self, site: Site) -> LayerSpec | None:
        has_layer = site.layer is not None and 0 <= site.layer < len(self.layers)
        return self.layers[site.layer or 0] if has_layer else None

    @cached_property
    def _outer_shapes(self) -> dict[Site, tuple[int, ...]]:
        table = (self.vocab_size, self.hidden_size)
        shapes = {EMBEDDING: table, HEAD: table, FINAL_NORM: (self.hidden_size,)}
        if width := self.layer_input_width:
            shapes[LAYER_INPUT_TABLE] = (self.vocab_size, self.num_layers * width)
            shapes[LAYER_INPUT_PROJECTION] = (self.num_layers * width, self.hidden_size)
            shapes[LAYER_INPUT_NORM] = (width,)
        return shapes


@cache
def _deal_rows(heights: tuple[int, ...], num_turns: int) -> tuple[Rows, ...]:
    """In each turn, every site has its share of rows."""
    turns = torch.arange(sum(heights)).view(num_turns, -1)
    dealt = turns.split([height // num_turns for height in heights], dim=1)
    if num_turns == 1:
        return tuple(slice(int(rows[0, 0]), int(rows[0, -1]) + 1) for rows in dealt)
    return tuple(rows.flatten() for rows in dealt)
