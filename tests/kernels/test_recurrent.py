"""The recurrent kernels, fed a sequence in pieces, against its whole in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from loramux_kernels.interface import DeltaHeads, SequenceTiles
from loramux_kernels.operands import Product
from loramux_kernels.paging import PagedState
from loramux_kernels.tiles import Tiles, sequence_tiles
from tests.kernels.fixtures import DEVICE, assert_close, each_backend, randn

# For each step, how many tokens each of three sequences has in it.
STEPS = [(1, 2, 37), (1, 1, 2), (5, 0, 1)]
HEADS = DeltaHeads(num_key_heads=1, num_value_heads=2, key_dim=24, value_dim=40)
QKV_WIDTH = 2 * 24 + 2 * 40

each_dtype = pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.float16, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def stale_state(line_width, num_lines):
    """Its pages hold NaN, and its first line is the last of a page."""
    num_pages = (2 + num_lines) // 3 + 1
    pool = torch.full((3 * num_pages, 3 * line_width + 4), torch.nan, device=DEVICE)
    tables = torch.randperm(len(pool), device=DEVICE).int().view(3, -1)
    return PagedState(pool.unfold(1, line_width, line_width), tables, first_line=2)


def run_in_steps(run, sequences, steps=STEPS):
    """`run` maps a batch's rows and its tiles to outputs. Returns each sequence's."""
    outputs, done = [[] for _ in sequences], np.zeros(len(sequences), np.int32)
    for lengths in np.array(steps, np.int32):
        table = sequence_tiles(np.cumsum(lengths) - lengths, lengths, np.arange(len(done)), done)
        lists = (Tiles.of(table[kept], 1, DEVICE) for kept in (lengths == 1, lengths > 1))
        tiles = SequenceTiles(*(Tiles(each.table, each.count, 1, 1) for each in lists))
        pieces = zip(sequences, done, lengths, strict=True)
        rows = torch.cat([whole[start : start + length] for whole, start, length in pieces])
        for own, piece in zip(outputs, run(rows, tiles).split(lengths.tolist()), strict=True):
            own.append(piece)
        done += lengths
    return [torch.cat(own) for own in outputs]


@each_backend
@each_dtype
@pytest.mark.parametrize(("num_taps", "is_gated"), [(4, False), (3, True)])
def test_a_convolution_carries_its_last_inputs_over(kernels, dtype, num_taps, is_gated):
    weight, bias = randn(num_taps, 48), randn(144 if is_gated else 48, dtype=dtype)
    sequences = [randn(length, len(bias), dtype=dtype) for length in np.sum(STEPS, 0)]
    state = stale_state(line_width=32, num_lines=5)

    def run(rows, tiles):
        return kernels.causal_conv(Product(rows, bias=bias), weight, is_gated, state, tiles)

    def convolve(x):
        padded = functional.pad(x.T, (num_taps - 1, 0))
        return functional.conv1d(padded, weight.double().T[:, None], groups=48).T

    for whole, output in zip(sequences, run_in_steps(run, sequences), strict=True):
        x = whole.double() + bias
        b, c, u = x.tensor_split(3, dim=1)
        assert_close(output, c * convolve(b * u) if is_gated else functional.silu(convolve(x)))


def delta_runner(kernels, rates):
    state = stale_state(HEADS.key_dim * HEADS.value_dim, HEADS.num_value_heads)

    def run(rows, tiles):
        qkv, gates = (part.contiguous() for part in rows.tensor_split([QKV_WIDTH], dim=1))
        return kernels.delta_rule(qkv, Product(gates), rates, HEADS, state, tiles)

    return run


def apply_delta_rule(rows, rates):
    s, outputs = rows.new_zeros(2, 24, 40, dtype=torch.float64), []
    for row in rows.double():
        q, k, v, _, b, a = row.split([24, 24, 80, 3, 2, 2])
        q, k = (x / (x @ x + 1e-6).sqrt() for x in (q, k))
        s = s * torch.exp(rates[0] * functional.softplus(a + rates[1]))[:, None, None]
        s = s + k[:, None] * (b.sigmoid()[:, None] * (v.view(2, 40) - k @ s))[:, None]
        outputs.append(q @ s / 24**0.5)
    return torch.stack(outputs)


def draw_rows(length, dtype):
    """Queries lean towards the keys, so that no output is small by cancellation."""
    rows = randn(length, QKV_WIDTH + 3 + 4)
    rows[:, :24] += 2 * rows[:, 24:48]
    return rows.to(dtype)


@each_backend
@each_dtype
def test_the_delta_rule_gives_the_same_in_blocks_as_token_by_token(kernels, dtype):
    rates = torch.tensor([[-0.02, -1.5], [0.3, -0.5]], device=DEVICE)
    sequences = [draw_rows(length, dtype) for length in np.sum(STEPS, 0)]
    outputs = run_in_steps(delta_runner(kernels, rates), sequences)
    for whole, output in zip(sequences, outputs, strict=True):
        assert_close(output, apply_delta_rule(whole, rates))


@each_backend
@each_dtype
def test_one_key_written_again_and_again_without_decay_stays_accurate(kernels, dtype):
    rates, rows = torch.zeros(2, 2, device=DEVICE), draw_rows(40, dtype)
    rows[:, :48], rows[:, -4:-2] = rows[0, :48].clone(), 6
    (output,) = run_in_steps(delta_runner(kernels, rates), [rows], [(40,)])
    assert_close(output, apply_delta_rule(rows, rates))


@each_backend
@pytest.mark.parametrize("column", [30, 60, -4, -2], ids=["k", "v", "b", "a"])
def test_a_nan_spoils_its_head_from_its_own_token_on(kernels, column):
    rates, rows = -torch.ones(2, 2, device=DEVICE), draw_rows(13, torch.float32)
    expected = apply_delta_rule(rows, rates)
    rows[7, column] = torch.nan
    (output,) = run_in_steps(delta_runner(kernels, rates), [rows], [(12,), (1,)])
    assert_close(output[:7], expected[:7])
    assert output[7:, 0].isnan().any(1).all()
