"""A layer: its blocks in order, and the norms around each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from loramux.models.blocks.mixer_specs import MixerSpec
from loramux.models.blocks.specs import BlockSpec, FeedForwardSpec, LayerInputSpec, LinearSpec

Key = TypeVar("Key")
Value = TypeVar("Value")


class NormPlaces(NamedTuple):
    """The norm in each place, by name. One name means different places in different families."""

    before_mixer: str | None
    after_mixer: str | None
    before_feed_forward: str | None
    after_feed_forward: str | None


NORMS_BEFORE = NormPlaces("input_layernorm", None, "post_attention_layernorm", None)
NORMS_AFTER = NormPlaces(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
NORMS_AROUND = NORMS_AFTER._replace(
    before_mixer="input_layernorm", before_feed_forward="pre_feedforward_layernorm"
)


class SublayerSpec(NamedTuple):
    """residual += norm_after(block(norm_before(residual)))"""

    norm_before: str | None
    block: BlockSpec
    norm_after: str | None


@dataclass(frozen=True)
class LayerSpec:
    hidden_size: int
    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    norm_places: NormPlaces = NORMS_BEFORE
    layer_input: LayerInputSpec | None = None
    has_scalar: bool = False
    """Whether it ends by multiplying the whole residual stream by its `layer_scalar`."""

    @cached_property
    def sublayers(self) -> list[SublayerSpec]:
        places = self.norm_places
        sublayers = [
            SublayerSpec(places.before_mixer, self.mixer, places.after_mixer),
            SublayerSpec(places.before_feed_forward, self.feed_forward, places.after_feed_forward),
        ]
        if self.layer_input:
            sublayers.append(SublayerSpec(None, self.layer_input, "post_per_layer_input_norm"))
        return sublayers

    @cached_property
    def linears(self) -> dict[str, LinearSpec]:
        return self._gather(lambda block: block.linears(self.hidden_size))

    @cached_property
    def linear_holding(self) -> dict[tuple[str, bool], LinearSpec]:
        """By the name of each layer in them, such as `k_proj`, and whether it is the experts'."""
        return {
            (name, linear.num_experts > 0): linear
            for linear in self.linears.values()
            for name in linear.outputs
        }

    @cached_property
    def norms(self) -> dict[str, int]:
        names = (name for each in self.sublayers for name in (each.norm_before, each.norm_after))
        around = dict.fromkeys(filter(None, names), self.hidden_size)
        return around | self._gather(lambda block: block.norms(self.hidden_size))

    @cached_property
    def constants(self) -> dict[str, tuple[int, ...]]:
        constants = self._gather(lambda block: block.constants(self.hidden_size))
        return constants | {"layer_scalar": (1,)} if self.has_scalar else constants

    @cached_property
    def interleavings(self) -> dict[tuple[str, ...], int]:
        return self._gather(lambda block: block.interleavings())

    def _gather(self, ask: Callable[[BlockSpec], Mapping[Key, Value]]) -> dict[Key, Value]:
        return {key: value for each in self.sublayers for key, value in ask(each.block).items()}
