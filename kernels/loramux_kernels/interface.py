"""The contract of each kernel, which the Triton version and its PyTorch reference both keep.

Activations are contiguous [rows, width] in the model's dtype, and sums run in float32. Rows never
affect one another, so padding rows may hold anything. `operands.py` describes the types that pass
between a matrix product and its neighbours.
"""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.cuda import Stream

from loramux_kernels.operands import (
    Activation,
    Activations,
    Branch,
    Product,
    QuantizedWeight,
    RmsNorm,
)
from loramux_kernels.paging import PagedAdapters, PagedKV, PagedState
from loramux_kernels.tiles import LoraTiles, Tiles

NO_TOKEN = -1
"""What `sample` returns for logits that hold NaN or +inf, or rule every token out."""
FIXED_POINT = 2.0**40
"""Probabilities are summed as integers at this scale, since those give one sum in any order."""


@dataclass(frozen=True)
class TokenPlaces:
    """Where each row of a batch belongs. All are [rows] int32."""

    batch_slots: Tensor
    """Negative for a padding row."""
    positions: Tensor
    rope_rows: Tensor
    """The row of the table of cosines and sines."""

    @cached_property
    def is_padding(self) -> Tensor:
        return self.batch_slots < 0


@dataclass(frozen=True)
class HeadNorms:
    """RMSNorm over each query and key head. Weights are [head_dim] or [rows, head_dim]."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    offset: float = 0.0
    """As in `RmsNorm`."""
    norms_values: bool = False
    """Whether value heads are normalised too. They have no weight."""


class QkvLayout(enum.Enum):
    """Which heads a row of attention's first product holds."""

    QKV = "the queries, the keys, the values"
    GATED_QKV = "the same, with a gate of the same size after each query head"
    QK = "the queries and the keys, which before their norm and rotation are the values too"
    Q = "the queries alone: another layer has stored the keys and values"

    def count_query_heads(self, num_heads: int, num_kv_heads: int) -> int:
        """How many of a row's `num_heads` are queries."""
        stored = {QkvLayout.Q: 0, QkvLayout.QK: 1}.get(self, 2) * num_kv_heads
        return (num_heads - stored) // (2 if self is QkvLayout.GATED_QKV else 1)


@dataclass(frozen=True)
class AttentionTiles:
    """The attention work of one batch."""

    decode: Tiles
    prefill: Tiles | None
    arrivals: tuple[Tensor, Tensor]
    """For each list, [most splits, kv heads] int32 scratch: all zero before and after a call."""
    prefill_stream: Stream | None = None
    """Where prefills may run beside the decodes, whose wait for memory hides their arithmetic."""


class SequenceTiles(NamedTuple):
    """The work of a recurrent layer: one tile for each sequence's chunk, however long."""

    decode: Tiles
    prefill: Tiles | None
    prefill_stream: Stream | None = None


class DeltaHeads(NamedTuple):
    """A gated delta net's heads. Each key head serves a run of value heads."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int


class Kernels(Protocol):
    """One back end."""

    CAPTURABLE: bool
    """Whether no kernel waits for the device, so that a CUDA graph can record them."""
    IS_INVARIANT: bool
    """Whether a token's bits are the same in any batch and any chunk."""
    SPLITS_KEYS: bool
    """Whether attention's lists may divide a row's keys among several tiles."""
    GATED_EXPAND_ROWS: int
    """The fewest rows for which `expand_and_activate` is to be used."""

    def lora_tile_rows(self, num_rows: int) -> int:
        """The best height for LoRA tiles in a batch of `num_rows`."""

    def prefill_tile_rows(self, queries_per_kv_head: int, head_dim: int, dtype: torch.dtype) -> int:
        """The height that prefill attention tiles must not exceed."""

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """x @ weight.T, for a contiguous `weight` [outputs, inputs]."""

    def multiplies_fp8(self, device: torch.device) -> bool:
        """Whether FP8 weights gain from FP8 activations there."""

    def quantize_rows(self, x: Tensor) -> Activations:
        """`x` with its FP8 codes and scales."""

    def quantized_linear(self, x: Activations, weight: QuantizedWeight) -> Product:
        """x @ W.T. It multiplies x's codes if x has any, and the weight must then be FP8 too."""

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        """W itself, [outputs, inputs]."""

    def finish_product(self, product: Product) -> Tensor:
        """Its value, [rows, width], for a reader that is not one of these kernels."""

    def lora_shrink(
        self, x: Tensor, adapters: PagedAdapters, tiles: LoraTiles, entry: int, num_slices: int
    ) -> Tensor:
        """SGMV: a_output[:, row, s, :r].sum(0) = A[adapter of row, s] @ x[row]

        Returns float32 [splits, rows, num_slices, tiles.max_lora_rank]. `r` is the height of that
        adapter's A for that slice; what lies beyond it is undefined.
        """

    def lora_expand(
        self,
        a_output: Tensor,
        adapters: PagedAdapters,
        tiles: LoraTiles,
        entry: int,
        widths: tuple[int, ...],
    ) -> Tensor:
        """SGMV: delta[row, columns of s] = B[row's adapter, s] @ a_output[:, row, s, :r].sum(0)

        Returns [rows, sum(widths)], with zeros where the adapter has no B. At most three slices.
        """

    def adapter_rows(
        self,
        default: Tensor,
        adapters: PagedAdapters,
        slots: Tensor,
        entry: int,
        rows: Tensor | None,
    ) -> Tensor:
        """out[i] = row `rows[i]` (or 0) of the entry in `slots[i]`, else `default` if it has none.

        `default` is [width] or [len(slots), width]. Returns [len(slots), width].
        """

    def add_rms_norm(
        self, residual: Tensor, branch: Branch | None, norm: RmsNorm | None, with_fp8: bool
    ) -> Activations:
        """Join `branch` to `residual`, in place. Returns it normalised, or else a copy."""

    def activate_and_multiply(self, gate_up: Product, activation: Activation) -> Activations:
        """activation(gate) * up, where gate and up are the halves of each row."""

    def expand_and_activate(
        self,
        gate_up: Product,
        a_output: Tensor,
        adapters: PagedAdapters,
        tiles: LoraTiles,
        entry: int,
        activation: Activation,
    ) -> Activations:
        """The same, with `lora_expand` of two slices as the delta. Padding rows are undefined."""

    def gate_heads(
        self,
        heads: Tensor,
        norm: RmsNorm | None,
        gates: Product,
        activation: Activation,
        first_column: int,
        head_stride: int,
    ) -> Tensor:
        """activation(gate) * norm(head), for `heads` [rows, heads, head_dim], as [rows, width].

        The gate of head h starts at column `first_column + h * head_stride` of `gates`.
        """

    def rope_and_store(
        self,
        qkv: Product,
        norms: HeadNorms | None,
        cos_sin: Tensor,
        places: TokenPlaces,
        kv: PagedKV,
        layout: QkvLayout = QkvLayout.QKV,
    ) -> Tensor:
        """Split qkv into heads, rotate q and k, and write k and v into their pages.

        `cos_sin` is float32 [table rows, rotary_dim]; dimension i pairs with i + rotary_dim / 2,
        and those past rotary_dim pass unchanged. Returns q as [rows, heads, head_dim].

        An element of v that is not finite is stored as 0, and that element of k as NaN. A mask
        can silence a key but not a value, which would spoil the chunk's earlier tokens, whose
        pages other requests may share.
        """

    def attention(
        self,
        queries: Tensor,
        kv: PagedKV,
        tiles: AttentionTiles,
        scale: float,
        window: int,
        soft_cap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """softmax(scale * q @ K.T) @ V over the keys up to each query's own position.

        A `window` other than 0 keeps only the last `window` of those keys. Other keys, and
        whatever lies past a sequence's end, have no effect even if NaN. Pages that lie
        wholly behind the window are not read. Returns q's shape.

        A `soft_cap` c other than 0 turns each score s into c * tanh(s / c). `sinks` is float32
        [heads]: one more score in each softmax, which has no value.
        """

    def causal_conv(
        self, x: Product, weight: Tensor, is_gated: bool, state: PagedState, tiles: SequenceTiles
    ) -> Tensor:
        """A convolution over each channel's last few tokens, by float32 `weight` [taps, channels].

        Returns silu(conv(x)); or if `is_gated`, c * conv(b * u) for the thirds b, c and u of x.
        `state` begins with the last inputs, [taps - 1, channels]. What it holds for positions
        before a sequence's first has no effect.
        """

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Product,
        rates: Tensor,
        heads: DeltaHeads,
        state: PagedState,
        tiles: SequenceTiles,
    ) -> Tensor:
        """For each token in turn and each value head, with q and k scaled to length 1:

            S *= exp(rate * softplus(a + bias))
            S += outer(sigmoid(b) * (v - S @ k), k)
            out = S @ q / sqrt(key_dim)

        The last columns of `gates` are each head's b, then each head's a. `rates` is float32
        [2, value heads]: the rates, then the biases. `state` has a line for each head's S,
        [value_dim, key_dim], which is taken as zeros at position 0. A token that is not finite
        spoils no earlier one. Returns [rows, value heads, value_dim].
        """

    def routed_tiles(
        self, keys: Tensor, num_slots: int, by_slot: bool, max_rows: int, num_programs: int
    ) -> Tiles:
        """List the runs of rows that share an expert, and if `by_slot` an adapter too.

        `keys` is ascending int32 `expert * num_slots + slot`. Rows whose key is `NO_EXPERT` get no
        tile. Routing is known only on the device, so this list is made there.
        """

    def grouped_gemm(self, x: Tensor, weights: Tensor, tiles: Tiles) -> Tensor:
        """out[row] = weights[expert of row] @ x[row], for weights [experts, outputs, inputs]."""

    def combine_experts(self, outputs: Product, places: Tensor, shares: Tensor) -> Tensor:
        """out[token] = sum over k(shares[token, k] * outputs[places[token, k]])

        `places` is int64 [tokens, experts per token], and `shares` has its shape.
        """

    def quantized_grouped_gemm(
        self, x: Activations, weights: QuantizedWeight, tiles: Tiles
    ) -> Tensor:
        """The same for quantised experts, with x as in `quantized_linear`."""

    def sample(self, logits: Tensor, options: Tensor, noise_keys: Tensor) -> Tensor:
        """Draw one token from each row of `logits`, which may be of any float dtype.

        `options` is float32 [rows, 4]: temperature (0 is greedy), the least logit allowed, min-p
        and top-p, applied in that order. Equal logits are kept or dropped together. The draw is
        the argmax of logit / temperature + Gumbel noise, and the noise is a hash of the token and
        the row's two int32 `noise_keys`. Returns [rows] int32.
        """

    def logprobs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        """log_softmax(logits) at int64 `token_ids` [rows, any number], in float32."""
