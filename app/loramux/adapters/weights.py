"""An adapter as maths: what it does to each site of the base, whatever its files looked like.

A site is one weight of the base, such as layer 3's q_proj. The PEFT reader produces this form, and
packing consumes it. Tensors are on the CPU, whole (not sharded), and of any float dtype.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from loramux.adapters.tasks import Task
from loramux.models.spec import Site

MAX_LORA_RANK = 1024


@dataclass(frozen=True)
class LowRank:
    """The weight delta `scale * b @ a`."""

    a: Tensor
    """[lora_rank, input width]. The embedding's input is the base vocabulary, one-hot."""
    b: Tensor
    """[output width, lora_rank]"""
    scale: float

    @property
    def lora_rank(self) -> int:
        return self.a.shape[0]


@dataclass(frozen=True)
class TokenRows:
    """Final rows of the embedding or the head: no delta or gain applies on top of them."""

    token_ids: Tensor
    """[count] int64, ascending. Holds every id that the adapter adds to the vocabulary."""
    rows: Tensor
    """[count, hidden size]"""


class HeadsShape(NamedTuple):
    num_heads: int
    num_blocks: int
    has_vocabulary: bool
    num_weights: int


@dataclass(frozen=True)
class MedusaHeads:
    """They guess the tokens after the next, and change no answer."""

    weights: list[list[Tensor]]
    """By block, then head: [hidden size, hidden size]."""
    biases: list[list[Tensor]]
    vocabularies: list[Tensor]
    """By head: [base vocabulary, hidden size]. Empty in version 2, which uses `lm_head`."""

    @property
    def shape(self) -> HeadsShape:
        groups = (*self.weights, *self.biases, self.vocabularies)
        size = sum(tensor.numel() for group in groups for tensor in group)
        return HeadsShape(len(self.weights[0]), len(self.weights), bool(self.vocabularies), size)


@dataclass(frozen=True, kw_only=True)
class AdapterWeights:
    """A linear layer, the embedding and the head all become

        y = gain * (W x + delta x) + bias

    where each term that the adapter leaves out is the base model's. The embedding and the head
    are separate here even when the base ties them. Experts take deltas only.
    """

    vocab_size: int
    """The base's, or more when the adapter adds tokens."""
    deltas: dict[Site, LowRank] = field(default_factory=dict)
    gains: dict[Site, Tensor] = field(default_factory=dict)
    """DoRA's factor on each output of the embedding or the head, [output width], in float32."""
    magnitudes: dict[Site, Tensor] = field(default_factory=dict)
    """DoRA inside the decoder, [output width]. The gains depend on how the base is served."""
    biases: dict[Site, Tensor] = field(default_factory=dict)
    """The whole bias in place of the base's, [output width]; `lora_bias` is folded in."""
    norms: dict[Site, Tensor] = field(default_factory=dict)
    """Norm weights in place of the base's."""
    tables: dict[Site, Tensor] = field(default_factory=dict)
    """`W` of the embedding or the head in place of the base's, [base vocabulary, hidden size]."""
    token_rows: dict[Site, TokenRows] = field(default_factory=dict)
    """For the embedding or the head."""
    invocation_token_ids: tuple[int, ...] = ()
    """Activated LoRA: it applies from the last place where the prompt holds these, onward."""
    medusa: MedusaHeads | None = None
    task: Task = "generate"
    score: Tensor | None = None
    """A classifier's head, [labels, hidden size]."""
    notes: list[str] = field(default_factory=list)
    """What the file holds that has no effect, for its owner to know."""
