"""Each kind of block as plain numbers: its maths, and the weights that it holds.

A family's `describe` builds these from a config. The names and shapes of a checkpoint's tensors,
their division among shards, and an adapter's places all follow from what a
`BlockSpec` lists. `mixer_specs.py` has the blocks that pass information between tokens.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from loramux_kernels.operands import SILU, Activation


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


class BlockSpec:
    """Names are those of sites: `models/names.py` leads to them from a file's own."""

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        """By the names under which the block asks for them."""
        raise NotImplementedError

    def norms(self, hidden_size: int) -> dict[str, int]:
        """Each one's width. An adapter may replace their weights."""
        return {}

    def constants(self, hidden_size: int) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that no adapter may change."""
        return {}

    def unused(self) -> tuple[str, ...]:
        """Modules that files may hold, although the model never runs them."""
        return ()

    def interleavings(self) -> dict[tuple[str, ...], int]:
        """For layers that a file stacks in one matrix, but by turns: how many turns each has."""
        return {}


@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    """down(activation(gate(x)) * up(x))"""

    width: int
    has_bias: bool = False
    activation: Activation = SILU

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
class ExpertsSpec(BlockSpec):
    """Many MLPs, of which a router picks a few for each token."""

    width: int
    num_experts: int
    experts_per_token: int
    normalizes_shares: bool = True
    """Whether the chosen experts' shares add up to 1."""
    scales_shares: bool = False
    """Whether each expert's share is then multiplied by a factor of its own."""
    has_bias: bool = False
    """In the router too."""
    activation: Activation = SILU
    is_stored_transposed: bool = False
    """Whether files hold [experts, inputs, outputs], with gate's and up's outputs by turns."""

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        each = MlpSpec(self.width, self.has_bias).linears(hidden_size, self.num_experts)
        outputs = {"router": self.num_experts}
        router = LinearSpec(outputs, hidden_size, Split.NONE, self.has_bias, is_router=True)
        return {f"experts.{name}": linear for name, linear in each.items()} | {"router": router}

    def constants(self, hidden_size: int) -> dict[str, tuple[int, ...]]:
        return {"per_expert_scale": (self.num_experts,)} if self.scales_shares else {}

    def interleavings(self) -> dict[tuple[str, ...], int]:
        return {("gate_proj", "up_proj"): self.width} if self.is_stored_transposed else {}


@dataclass(frozen=True)
class _ExpertsAndMlp(BlockSpec):
    experts: ExpertsSpec
    mlp: MlpSpec

    @property
    def width(self) -> int:
        return max(self.experts.width, self.mlp.width)

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        return self.mlp.linears(hidden_size) | self.experts.linears(hidden_size)


class SharedExpertSpec(_ExpertsAndMlp):
    """experts(x) + sigmoid(gate(x)) * mlp(x)"""

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        gate = LinearSpec({"shared_expert_gate": 1}, hidden_size, Split.NONE, is_router=True)
        return super().linears(hidden_size) | {"shared_gate": gate}


class ExpertsBesideMlpSpec(_ExpertsAndMlp):
    """The sum of the two, each between norms of its own. The router has a third."""

    MLP_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm_1")
    EXPERT_NORMS = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")

    def norms(self, hidden_size: int) -> dict[str, int]:
        return dict.fromkeys((*self.MLP_NORMS, *self.EXPERT_NORMS), hidden_size)

    def constants(self, hidden_size: int) -> dict[str, tuple[int, ...]]:
        return self.experts.constants(hidden_size) | {"router_scale": (hidden_size,)}


@dataclass(frozen=True)
class LayerInputSpec(BlockSpec):
    """projection(activation(gate(x)) * this layer's own embedding of the token)"""

    width: int
    activation: Activation

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        return {
            "input_gate": LinearSpec({"per_layer_input_gate": self.width}, hidden_size, Split.NONE),
            "input_projection": LinearSpec(
                {"per_layer_projection": hidden_size}, self.width, Split.NONE
            ),
        }


FeedForwardSpec = MlpSpec | ExpertsSpec | SharedExpertSpec | ExpertsBesideMlpSpec
