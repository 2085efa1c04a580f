import pytest

from loramux_kernels import reference
from loramux_kernels.gpu.invariant import INVARIANT
from tests.kernels.fixtures import assert_close, each_dtype, gpu, randn


@pytest.mark.parametrize(
    "kernels", [reference, gpu, INVARIANT], ids=["reference", "triton", "invariant"]
)
@each_dtype
@pytest.mark.parametrize(("num_rows", "num_inputs"), [(1, 72), (1, 2100), (3, 72), (65, 72)])
def test_linear(kernels, dtype, num_rows, num_inputs):
    x, weight = randn(num_rows, num_inputs, dtype=dtype), randn(21, num_inputs, dtype=dtype)
    assert_close(kernels.linear(x, weight), x.double() @ weight.double().T)
