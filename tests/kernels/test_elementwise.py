import pytest
import torch
from torch.nn import functional

from loramux_kernels.operands import (
    FP8,
    FP8_HEADROOM,
    GELU_TANH,
    SIGMOID,
    SILU,
    Activation,
    Branch,
    Product,
    RmsNorm,
)
from tests.kernels.fixtures import DEVICE, assert_close, each_backend, each_dtype, ints, randn

each_form = pytest.mark.parametrize("form", ["plain", "delta", "split", "scaled"])


def draw_product(form, width, dtype):
    """A product of three rows, and its value in float64."""
    base, delta, bias = (
        randn(*shape, dtype=dtype) for shape in ((3, 4, width), (3, width), (width,))
    )
    if form == "split":
        return Product(base, delta, bias), base.double().sum(1) + delta + bias
    base = base[:, 0].contiguous()
    if form == "scaled":
        rows, columns = randn(3) / FP8_HEADROOM, randn(width)
        scaled = base.double() * (FP8_HEADROOM * rows[:, None]) * columns
        return Product(base, delta, bias, rows, columns), scaled + delta + bias
    return (
        (Product(base, delta), base.double() + delta)
        if form == "delta"
        else (Product(base), base.double())
    )


def assert_rounded_to_fp8(x):
    """torch's own rounding, but where a last bit of the quotient decides a tie."""
    assert_close(x.scales[:, None], x.values.double().abs().amax(1, keepdim=True) / 448)
    quotients = x.values.float() / x.scales[:, None]
    nearby = [(quotients * nudge).to(FP8).float() for nudge in (1 - 1e-6, 1 + 1e-6)]
    assert ((x.codes.float() == nearby[0]) | (x.codes.float() == nearby[1])).all()


@each_backend
@each_dtype
@each_form
def test_finish_product(kernels, dtype, form):
    product, value = draw_product(form, 1100, dtype)
    assert_close(kernels.finish_product(product), value)


@each_backend
@each_dtype
@pytest.mark.parametrize(
    ("form", "weight_shape", "with_fp8"),
    [
        (None, (200,), False),
        ("plain", (200,), False),
        ("split", (3, 200), False),
        ("scaled", (200,), True),
    ],
)
def test_add_rms_norm(kernels, dtype, form, weight_shape, with_fp8):
    residual, weight = randn(3, 200, dtype=dtype), randn(*weight_shape, dtype=dtype)
    branch, value = draw_product(form, 200, dtype) if form else (None, 0)
    total = residual.double() + 0.5 * value

    normed = kernels.add_rms_norm(
        residual, branch and Branch(branch, 0.5), RmsNorm(weight, 0.1), with_fp8
    )
    assert_close(residual, total)
    assert_close(normed.values, functional.rms_norm(total, (200,), eps=0.1) * weight)
    assert (normed.codes is not None) == with_fp8
    if with_fp8:
        assert_rounded_to_fp8(normed)


@each_backend
@each_dtype
@each_form
def test_silu_and_multiply(kernels, dtype, form):
    gate_up, value = draw_product(form, 2 * 1100, dtype)
    gate, up = value.chunk(2, dim=1)
    assert_close(kernels.activate_and_multiply(gate_up, SILU).values, functional.silu(gate) * up)


@each_backend
@each_dtype
@pytest.mark.parametrize("has_norm", [True, False])
def test_a_branch_may_have_its_own_norm_and_scale_the_stream(kernels, dtype, has_norm):
    residual, inner, outer = (randn(*shape, dtype=dtype) for shape in ((3, 200), (3, 200), (200,)))
    product, value = draw_product("split", 200, dtype)
    total = 0.7 * (residual + functional.rms_norm(value, (200,), eps=0.3) * (1 + inner.double()))
    expected = functional.rms_norm(total, (200,), eps=0.1) * (1 + outer.double())

    branch = Branch(product, 1.0, RmsNorm(inner, 0.3, offset=1.0), stream_scale=0.7)
    norm = RmsNorm(outer, 0.1, offset=1.0) if has_norm else None
    result = kernels.add_rms_norm(residual, branch, norm, False).values
    assert_close(residual, total)
    assert_close(result, expected if has_norm else total)
    assert result.data_ptr() != residual.data_ptr()


GATES = {
    GELU_TANH: lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    SIGMOID: lambda gate, up: gate.sigmoid() * up,
    Activation("silu", 1.7, 1.5): lambda gate, up: (
        functional.silu(1.7 * gate.clamp(max=1.5)) / 1.7 * (up.clamp(-1.5, 1.5) + 1)
    ),
}


@each_backend
@each_dtype
@pytest.mark.parametrize("activation", GATES, ids=str)
def test_other_activations(kernels, dtype, activation):
    gate_up, value = draw_product("delta", 2 * 300, dtype)
    gated = kernels.activate_and_multiply(gate_up, activation)
    assert_close(gated.values, GATES[activation](*value.chunk(2, dim=1)))


@each_backend
@each_dtype
@pytest.mark.parametrize("has_norm", [True, False])
def test_each_head_finds_its_gate_among_other_columns(kernels, dtype, has_norm):
    heads, weight = randn(3, 5, 24, dtype=dtype), randn(3, 24, dtype=dtype)
    gates, value = draw_product("scaled", 5 * 48 + 60, dtype)
    normed = functional.rms_norm(heads.double(), (24,), eps=0.1) * weight[:, None]
    expected = value[:, : 5 * 48].view(3, 5, 48)[..., 24:].sigmoid() * (
        normed if has_norm else heads
    )
    norm = RmsNorm(weight, 0.1) if has_norm else None
    assert_close(kernels.gate_heads(heads, norm, gates, SIGMOID, 24, 48), expected.flatten(1))


@each_backend
def test_rows_round_to_fp8_at_every_magnitude_and_zeros_stay_zeros(kernels):
    x = randn(3, 3000) * torch.logspace(-7, 0, 3000, device=DEVICE)
    assert_rounded_to_fp8(kernels.quantize_rows(x))
    silent = kernels.quantize_rows(torch.zeros_like(x))
    assert not (silent.codes.float() * silent.scales[:, None]).any()


@each_backend
@each_dtype
def test_each_token_sums_its_experts_outputs_with_their_own_biases(kernels, dtype):
    base, delta, biases, shares = (
        randn(*shape, dtype=dtype) for shape in ((6, 1030), (6, 1030), (4, 1030), (3, 2))
    )
    experts, places = ints([0, 0, 1, 3, 3, 3]), ints([[4, 0], [2, 5], [1, 3]]).long()
    outputs = base.double() + delta + biases[experts]
    combined = kernels.combine_experts(
        Product(base, delta, biases, bias_rows=experts), places, shares
    )
    assert_close(combined, torch.einsum("tk,tkw->tw", shares.double(), outputs[places]))
