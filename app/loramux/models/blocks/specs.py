"""Each kind of block as plain numbers: its maths, and the weights that it holds.

A family's `describe` builds these from a config. The names and shapes of a checkpoint's tensors,
their division among shards, and an adapter's places all follow from `linears` and `norms`.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from loramux.models.rope import RopeSpec


class Split(enum.Enum):
    """How a linear layer is shared out under tensor parallelism."""

    COLUMN = "each shard computes some of the outputs"
    ROW = "each shard reads some of the inputs, and the outputs are summed"
    NONE = "each shard computes all of it"


@dataclass(frozen=True)
class LinearSpec:
    """Up to three linear layers that read one input and run as one product, such as q, k and v."""

    outputs: Mapping[str, int]
    """Each layer's name and width."""
    num_inputs: int
    split: Split
    has_bias: bool = False
    head_dim: int = 0
    """If the dimension that is split consists of heads, their size. No head is ever divided."""
    num_experts: int = 0
    is_router: bool = False
    """A small error there picks another expert, so it is never quantised on loading."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    window: int = 0
    """How many tokens a query sees, itself included; 0 for all."""
    qkv_bias: bool = False
    output_bias: bool = False
    has_head_norms: bool = False

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        qkv, output = {"q_proj": queries, "k_proj": keys, "v_proj": keys}, {"o_proj": hidden_size}
        return {
            "qkv": LinearSpec(qkv, hidden_size, Split.COLUMN, self.qkv_bias, self.head_dim),
            "output": LinearSpec(output, queries, Split.ROW, self.output_bias, self.head_dim),
        }

    def norms(self) -> dict[str, int]:
        return dict.fromkeys(("q_norm", "k_norm") if self.has_head_norms else (), self.head_dim)


@dataclass(frozen=True)
class MlpSpec:
    """down(silu(gate(x)) * up(x))"""

    width: int
    has_bias: bool = False

    def linears(self, hidden_size: int, num_experts: int = 0) -> dict[str, LinearSpec]:
        gate_up = dict.fromkeys(("gate_proj", "up_proj"), self.width)
        down, bias = {"down_proj": hidden_size}, self.has_bias
        return {
            "gate_up": LinearSpec(
                gate_up, hidden_size, Split.COLUMN, bias, num_experts=num_experts
            ),
            "down": LinearSpec(down, self.width, Split.ROW, bias, num_experts=num_experts),
        }


@dataclass(frozen=True)
class ExpertsSpec:
    """Many MLPs, of which a router picks a few for each token."""

    width: int
    num_experts: int
    experts_per_token: int
    normalizes_shares: bool = True
    """Whether the chosen experts' shares add up to 1."""

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        router = LinearSpec({"router": self.num_experts}, hidden_size, Split.NONE, is_router=True)
        return MlpSpec(self.width).linears(hidden_size, self.num_experts) | {"router": router}


@dataclass(frozen=True)
class LayerSpec:
    """A mixer, which passes information between tokens, and a feed-forward block, which does not.

    Each reads the residual stream through a norm, and its result is added back.
    """

    hidden_size: int
    mixer: AttentionSpec
    feed_forward: MlpSpec | ExpertsSpec
    mixer_norm: str = "input_layernorm"
    feed_forward_norm: str = "post_attention_layernorm"

    @cached_property
    def linears(self) -> dict[str, LinearSpec]:
        """By the names under which the blocks ask for them."""
        return self.mixer.linears(self.hidden_size) | self.feed_forward.linears(self.hidden_size)

    @cached_property
    def linear_holding(self) -> dict[str, LinearSpec]:
        """By the name of each layer in them, such as `k_proj`."""
        return {name: linear for linear in self.linears.values() for name in linear.outputs}

    @cached_property
    def norms(self) -> dict[str, int]:
        """Each norm's name and width."""
        own = dict.fromkeys((self.mixer_norm, self.feed_forward_norm), self.hidden_size)
        return own | self.mixer.norms()
