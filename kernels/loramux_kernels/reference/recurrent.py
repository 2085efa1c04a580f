"""PyTorch references for the layers that keep a state: one sequence, and one token, at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from loramux_kernels.interface import DeltaHeads, SequenceTiles
from loramux_kernels.operands import Product
from loramux_kernels.paging import PagedState
from loramux_kernels.reference.elementwise import evaluate
from loramux_kernels.tiles import BATCH_SLOT, FIRST_POSITION, FIRST_ROW, NUM_ROWS


def _chunks(tiles: SequenceTiles) -> Iterator[tuple[slice, int, int]]:
    """Each one's rows, batch slot and first position."""
    for work in filter(None, (tiles.decode, tiles.prefill)):
        for tile in work.used().tolist():
            rows = slice(tile[FIRST_ROW], tile[FIRST_ROW] + tile[NUM_ROWS])
            yield rows, tile[BATCH_SLOT], tile[FIRST_POSITION]


def causal_conv(
    x: Product, weight: Tensor, is_gated: bool, state: PagedState, tiles: SequenceTiles
) -> Tensor:
    (num_taps, num_channels), inputs = weight.shape, evaluate(x)
    if is_gated:
        b, c, u = inputs.chunk(3, dim=1)
        inputs = b * u
    out, num_kept = torch.empty_like(inputs), (num_taps - 1) * num_channels
    for rows, batch_slot, first_position in _chunks(tiles):
        place = state.locate(batch_slot, -(-num_kept // state.pages.shape[2]))
        lines = state.pages[place]
        kept = lines.view(-1)[:num_kept].view(-1, num_channels)
        kept[: max(len(kept) - first_position, 0)] = 0
        padded = torch.cat([kept, inputs[rows]])
        out[rows] = (padded.unfold(0, num_taps, 1) * weight.T).sum(2)
        kept.copy_(padded[-len(kept) :])
        state.pages[place] = lines
    return (c * out if is_gated else functional.silu(out)).to(x.base.dtype)


def delta_rule(
    qkv: Tensor,
    gates: Product,
    rates: Tensor,
    heads: DeltaHeads,
    state: PagedState,
    tiles: SequenceTiles,
) -> Tensor:
    num_key_heads, num_heads, key_dim, value_dim = heads
    qk, v = qkv.float().tensor_split([2 * num_key_heads * key_dim], dim=1)
    qk, v = qk.unflatten(1, (2, -1, key_dim)), v.unflatten(1, (-1, value_dim))
    qk = qk * torch.rsqrt(qk.square().sum(3, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(num_heads // num_key_heads, dim=2)[..., None].unbind(1)
    b, a = evaluate(gates)[:, -2 * num_heads :].chunk(2, dim=1)
    strengths = b.sigmoid()[..., None, None]
    decays = torch.exp(rates[0] * functional.softplus(a + rates[1]))[..., None, None]

    out = torch.empty_like(v)
    for rows, batch_slot, first_position in _chunks(tiles):
        place = state.locate(batch_slot, num_heads)
        s = state.pages[place].view(num_heads, value_dim, key_dim)
        if first_position == 0:
            s.zero_()
        for row in range(rows.start, rows.stop):
            s *= decays[row]
            s.addcmul_(strengths[row] * (v[row, ..., None] - s @ k[row]), k[row].mT)
            out[row] = (s @ q[row])[..., 0]
        state.pages[place] = s.flatten(1)
    return out.mul_(key_dim**-0.5).to(qkv.dtype)
