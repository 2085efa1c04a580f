import pytest

from tests.kernels.fixtures import assert_close, each_backend, each_dtype, randn


@each_backend
@each_dtype
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("num_rows", "num_inputs"), [(1, 72), (1, 2100), (3, 72), (65, 72)])
def test_linear(kernels, dtype, has_bias, num_rows, num_inputs):
    x, weight = randn(num_rows, num_inputs, dtype=dtype), randn(21, num_inputs, dtype=dtype)
    bias = 10 * randn(21, dtype=dtype) if has_bias else None
    expected = x.double() @ weight.double().T + (bias if has_bias else 0)
    assert_close(kernels.linear(x, weight, bias), expected)
