"""A model as a list of block specs, and the address of each of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from loramux.models.blocks.specs import ExpertsSpec, LayerSpec, LinearSpec

ATTENTION_LINEARS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_LINEARS = ("gate_proj", "up_proj", "down_proj")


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
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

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
        blocks = (layer.feed_forward for layer in self.layers)
        return next((block for block in blocks if isinstance(block, ExpertsSpec)), None)

    @property
    def num_experts(self) -> int:
        return self.experts.num_experts if self.experts else 0

    @cached_property
    def biased(self) -> frozenset[str]:
        """The names of the linear layers that have a bias."""
        return frozenset(site.name for site in self.sites() if self.has_bias(site))

    def linear(self, site: Site) -> LinearSpec | None:
        """The product that `site` is a slice of, if it is a linear layer inside the decoder."""
        if site.layer is None or not 0 <= site.layer < len(self.layers):
            return None
        linear = self.layers[site.layer].linear_holding.get(site.name)
        return linear if linear and site.expert in (range(linear.num_experts) or [None]) else None

    def has_bias(self, site: Site) -> bool:
        linear = self.linear(site)
        return linear is not None and linear.has_bias

    def shape(self, site: Site) -> tuple[int, ...] | None:
        """The shape of the weight at `site`, or None if this model has no such module."""
        if site.layer is None:
            table = (self.vocab_size, self.hidden_size)
            return {EMBEDDING: table, HEAD: table, FINAL_NORM: (self.hidden_size,)}.get(site)
        if linear := self.linear(site):
            return (linear.outputs[site.name], linear.num_inputs)
        has_layer = 0 <= site.layer < len(self.layers) and site.expert is None
        width = self.layers[site.layer].norms.get(site.name) if has_layer else None
        return (width,) if width else None

    def norm_sites(self) -> Iterator[Site]:
        yield FINAL_NORM
        for index, layer in enumerate(self.layers):
            yield from (Site(name, index) for name in layer.norms)

    def sites(self) -> Iterator[Site]:
        """Every module that has a weight, a tied head included."""
        yield from (EMBEDDING, HEAD, *self.norm_sites())
        for index, layer in enumerate(self.layers):
            for name, linear in layer.linear_holding.items():
                for expert in range(linear.num_experts) or [None]:
                    yield Site(name, index, expert)
