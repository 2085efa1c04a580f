"""The specs of the mixers: the blocks that pass information between tokens, and so keep some."""

import enum
from dataclasses import dataclass

from loramux.models.blocks.specs import BlockSpec, LinearSpec, Split
from loramux.models.pages import StateShape
from loramux.models.rope import RopeSpec
from loramux_kernels.interface import DeltaHeads, QkvLayout


class QkNorm(enum.Enum):
    NONE = "queries and keys have no norm"
    EACH_HEAD = "each head is normalised, with a weight that the heads share"
    UNWEIGHTED = "the same without a weight"
    ALL_HEADS = "the heads are normalised as one vector, which spans the shards"


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    window: int = 0
    """How many tokens a query sees, itself included; 0 for all."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: QkNorm = QkNorm.NONE
    norms_values: bool = False
    layout: QkvLayout = QkvLayout.QKV
    kv_layer: int | None = None
    """With `QkvLayout.Q`, the layer whose keys and values it reads."""
    has_gate_layer: bool = False
    """Whether a linear layer of its own gates the heads, as `GATED_QKV`'s gates do."""
    soft_cap: float = 0.0
    has_sinks: bool = False

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        qkv = {
            QkvLayout.QKV: {"q_proj": queries, "k_proj": keys, "v_proj": keys},
            QkvLayout.GATED_QKV: {"q_proj": 2 * queries, "k_proj": keys, "v_proj": keys},
            QkvLayout.QK: {"q_proj": queries, "k_proj": keys},
            QkvLayout.Q: {"q_proj": queries},
        }[self.layout]
        output = {"o_proj": hidden_size}
        linears = {
            "qkv": LinearSpec(qkv, hidden_size, Split.COLUMN, self.qkv_bias, self.head_dim),
            "output": LinearSpec(output, queries, Split.ROW, self.output_bias, self.head_dim),
        }
        if self.has_gate_layer:
            linears["gate"] = LinearSpec({"attention_gate": queries}, hidden_size, Split.COLUMN)
        return linears

    def norms(self, hidden_size: int) -> dict[str, int]:
        if self.qk_norm in (QkNorm.NONE, QkNorm.UNWEIGHTED):
            return {}
        heads = {"q_norm": self.num_heads, "k_norm": self.num_kv_heads}
        return {
            name: self.head_dim * (count if self.qk_norm is QkNorm.ALL_HEADS else 1)
            for name, count in heads.items()
            if name not in self.unused()
        }

    def constants(self, hidden_size: int) -> dict[str, tuple[int, ...]]:
        return {"sinks": (self.num_heads,)} if self.has_sinks else {}

    def unused(self) -> tuple[str, ...]:
        return ("k_proj", "v_proj", "k_norm") if self.layout is QkvLayout.Q else ()

    def divides_among(self, num_shards: int) -> bool:
        """Several shards may hold the same KV head."""
        fewer, more = sorted((self.num_kv_heads, num_shards))
        return self.num_heads % num_shards == 0 and more % fewer == 0

    def describe_heads(self) -> str:
        return f"{self.num_heads} attention heads and {self.num_kv_heads} KV heads"


@dataclass(frozen=True)
class DeltaNetSpec(BlockSpec):
    """A gated delta net: linear attention whose state forgets, and corrects what it holds."""

    heads: DeltaHeads
    num_taps: int

    @property
    def widths(self) -> dict[str, int]:
        """Of the layers that pass through the convolution."""
        keys = self.heads.num_key_heads * self.heads.key_dim
        values = self.heads.num_value_heads * self.heads.value_dim
        return {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values}

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        values, num_heads = self.widths["in_proj_v"], self.heads.num_value_heads
        gates = {"in_proj_z": values, "in_proj_b": num_heads, "in_proj_a": num_heads}
        return {
            "qkv": LinearSpec(self.widths, hidden_size, Split.COLUMN),
            "gates": LinearSpec(gates, hidden_size, Split.COLUMN),
            "output": LinearSpec({"out_proj": hidden_size}, values, Split.ROW),
        }

    def norms(self, hidden_size: int) -> dict[str, int]:
        return {"gated_norm": self.heads.value_dim}

    def constants(self, hidden_size: int) -> dict[str, tuple[int, ...]]:
        each_head = (self.heads.num_value_heads,)
        conv = (sum(self.widths.values()), 1, self.num_taps)
        return {"conv": conv, "A_log": each_head, "dt_bias": each_head}

    def interleavings(self) -> dict[tuple[str, ...], int]:
        stacks = ((*self.widths, "in_proj_z"), ("in_proj_b", "in_proj_a"))
        return dict.fromkeys(stacks, self.heads.num_key_heads)

    def state(self, num_shards: int) -> StateShape:
        """A line for each head, then the convolution's last inputs."""
        line = self.heads.key_dim * self.heads.value_dim
        num_kept = (self.num_taps - 1) * sum(self.widths.values()) // num_shards
        return StateShape(self.heads.num_value_heads // num_shards - (-num_kept // line), line)

    def divides_among(self, num_shards: int) -> bool:
        return self.heads.num_key_heads % num_shards == 0

    def describe_heads(self) -> str:
        return f"{self.heads.num_key_heads} key heads of linear attention"


@dataclass(frozen=True)
class ShortConvSpec(BlockSpec):
    """out(c * conv(b * x)), for three projections b, c and x of its input."""

    width: int
    num_taps: int

    def linears(self, hidden_size: int) -> dict[str, LinearSpec]:
        inputs = dict.fromkeys(("in_proj_B", "in_proj_C", "in_proj_x"), self.width)
        return {
            "input": LinearSpec(inputs, hidden_size, Split.COLUMN),
            "output": LinearSpec({"out_proj": hidden_size}, self.width, Split.ROW),
        }

    def constants(self, hidden_size: int) -> dict[str, tuple[int, ...]]:
        return {"conv": (self.width, 1, self.num_taps)}

    def state(self, num_shards: int) -> StateShape:
        return StateShape(self.num_taps - 1, self.width // num_shards)

    def divides_among(self, num_shards: int) -> bool:
        return self.width % num_shards == 0

    def describe_heads(self) -> str:
        return f"{self.width} channels of convolution"


MixerSpec = AttentionSpec | DeltaNetSpec | ShortConvSpec
