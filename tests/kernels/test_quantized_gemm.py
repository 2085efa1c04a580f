"""Products on quantised weights, against float64 on the values that the codes stand for."""

import pytest
import torch

from loramux_kernels.operands import FP8, Activations, QuantizedWeight
from loramux_kernels.tiles import NO_EXPERT
from tests.kernels.fixtures import DEVICE, assert_close, each_backend, each_dtype, gpu, ints, randn
from tests.kernels.quantized import LAYOUTS, draw_weight

FP8_LAYOUTS = [layout for layout in LAYOUTS if layout.startswith("fp8")]
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
on_gpu = pytest.mark.gpu


def check_linear(kernels, layout, dtype, shape, with_fp8=False):
    num_rows, num_outputs, num_inputs = shape
    weight, values = draw_weight(layout, num_outputs, num_inputs, DEVICE)
    x, inputs = draw_inputs(kernels, num_rows, num_inputs, dtype, with_fp8)
    assert_close(kernels.finish_product(kernels.quantized_linear(x, weight)), inputs @ values.T)


def draw_inputs(kernels, num_rows, num_inputs, dtype, with_fp8):
    x = randn(num_rows, num_inputs, dtype=dtype)
    if not with_fp8:
        return Activations(x), x.double()
    rounded = kernels.quantize_rows(x)
    return rounded, rounded.codes.double() * rounded.scales[:, None]


@each_backend
@each_dtype
@each_layout
def test_weights_dequantise_and_multiply_at_sizes_that_fill_no_block(kernels, dtype, layout):
    weight, values = draw_weight(layout, 80, 208, DEVICE)
    assert_close(kernels.dequantize(weight, dtype), values)
    check_linear(kernels, layout, dtype, (3, 80, 208))


@each_dtype
@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout.startswith("int4")])
def test_one_row_meets_int4_weights(dtype, layout):
    for num_outputs, num_inputs in (16, 208), (8, 4096 + 256), (10, 128):
        check_linear(gpu, layout, dtype, (1, num_outputs, num_inputs))


@pytest.mark.parametrize("num_rows", [2, 17, 40, 70, 200, 300, 1500])
def test_every_tiling_and_the_scratch_copy_agree(num_rows):
    check_linear(gpu, "int4_whole_rows", torch.float16, (num_rows, 48, 512))


@each_backend
@pytest.mark.parametrize("layout", FP8_LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 80, 512), (70, 48, 208)], ids=str)
def test_fp8_activations_multiply_as_their_codes(kernels, layout, shape):
    check_linear(kernels, layout, torch.float16, shape, with_fp8=True)


@on_gpu
@pytest.mark.parametrize("layout", ["fp8_by_row", "fp8_blocks", "int4", "table", "mxfp4"])
def test_full_size(layout):
    for num_rows in (1, 32, 64, 512):
        check_linear(gpu, layout, torch.bfloat16, (num_rows, 4096, 14336), layout in FP8_LAYOUTS)


@on_gpu
@pytest.mark.parametrize("layout", ["int4", "mxfp4"])
@pytest.mark.parametrize("num_rows", [1, 32, 64, 128, 256])
def test_a_busy_card_gives_the_same_bits_every_time(num_rows, layout):
    weight, _ = draw_weight(layout, 28672, 4096, DEVICE)
    x = Activations(randn(num_rows, 4096, dtype=torch.bfloat16))
    first = gpu.quantized_linear(x, weight).base
    differs = [(gpu.quantized_linear(x, weight).base != first).any() for _ in range(1000)]
    assert not torch.stack(differs).any()


@each_backend
@pytest.mark.parametrize(
    ("layout", "with_fp8", "height"),
    [
        ("fp8_by_row", True, 16),
        ("fp8_blocks", True, 64),
        ("int4_zeros", False, 16),
        ("table", False, 64),
        ("mxfp4", False, 32),
    ],
)
def test_each_row_meets_its_own_experts_weights(kernels, layout, with_fp8, height):
    weights, values = draw_weight(layout, 80, 256, DEVICE, num_experts=4)
    experts = [0] * 20 + [2] + [3] * 70
    x, inputs = draw_inputs(kernels, len(experts) + 2, 256, torch.float16, with_fp8)
    tiles = kernels.routed_tiles(ints([*experts, NO_EXPERT, NO_EXPERT]), 1, False, height, 2)
    expected = torch.einsum("rk,rnk->rn", inputs[:-2], values[experts])
    assert_close(kernels.quantized_grouped_gemm(x, weights, tiles)[:-2], expected)


def test_every_fp8_code_decodes_exactly():
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(2, 128).clone()
    codes[:, -1] = 0  # NaN
    weight = QuantizedWeight(codes.view(FP8), 128, 128)
    assert torch.equal(gpu.dequantize(weight, torch.float32), codes.view(FP8).float())


@on_gpu
def test_the_forms_for_cards_without_fp8_give_the_same_values(monkeypatch):
    monkeypatch.setattr("loramux_kernels.gpu.fp8.multiplies_fp8", lambda _: False)
    for layout in ("fp8_by_row", "fp8_blocks", "table_fp8_scales"):
        check_linear(gpu, layout, torch.bfloat16, (5, 80, 512))
