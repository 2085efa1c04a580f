import math

import pytest
import torch

from loramux_kernels import reference
from loramux_kernels.interface import NO_TOKEN
from tests.kernels.fixtures import DEVICE, each_backend, each_dtype, gpu, ints, randn

ANY = -math.inf


def draw(kernels, logits, options, seed=0):
    generator = torch.Generator().manual_seed(seed)
    keys = torch.randint(-(2**31), 2**31, (len(logits), 2), generator=generator).int()
    options = torch.tensor(options, dtype=torch.float32).expand(len(logits), 4).contiguous()
    return kernels.sample(logits, options.to(DEVICE), keys.to(DEVICE))


@each_dtype
def test_rejection_draws_what_sorting_draws(dtype):
    options = [
        (0, ANY, 0, 1),
        (1, ANY, 0, 1),
        (0.8, ANY, 0, 0.95),
        (1.5, ANY, 0, 0.3),
        (1, ANY, 0, 0),
        (2, 3, 0, 0.5),
        (1, ANY, 0.05, 1),
    ] * 3
    logits = randn(len(options), 5000, dtype=dtype) * 2
    tokens = draw(gpu, logits, options)
    assert tokens.tolist() == draw(reference, logits, options).tolist()
    assert (tokens != logits.argmax(1)).sum() > len(options) / 2


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ((1, ANY, 0, 1), [0.5, 0.25, 0.15, 0.07, 0.03]),
        ((0.5, ANY, 0, 1), [0.25, 0.0625, 0.0225, 0.0049, 0.0009]),
        ((1, ANY, 0, 0.8), [0.5, 0.25, 0.15, 0, 0]),
        ((1, ANY, 0.1, 1), [0.5, 0.25, 0.15, 0.07, 0]),
        ((1, math.log(0.1), 0, 0.8), [0.5, 0.25, 0, 0, 0]),  # top-p counts only what top-k keeps
    ],
)
@pytest.mark.parametrize(
    "kernels", [reference, pytest.param(gpu, marks=pytest.mark.gpu)], ids=["reference", "triton"]
)
def test_draws_follow_the_filtered_distribution(kernels, options, weights):
    num_draws = 40_000
    logits = torch.tensor([0.5, 0.25, 0.15, 0.07, 0.03], device=DEVICE).log().repeat(num_draws, 1)
    counts = draw(kernels, logits, options).cpu().bincount(minlength=5)
    expected = torch.tensor(weights) / sum(weights) * num_draws
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


@each_backend
@pytest.mark.parametrize("temperature", [0, 1])
def test_spoilt_logits_give_no_token_and_spare_the_other_rows(kernels, temperature):
    logits = torch.full((4, 50), -math.inf, device=DEVICE)
    logits[[0, 1, 3], 7] = 1
    logits[0, 30], logits[1, 30] = math.nan, math.inf
    assert draw(kernels, logits, (temperature, ANY, 0, 0.9)).tolist() == [NO_TOKEN] * 3 + [7]


@each_backend
def test_greedy_takes_the_first_of_equals(kernels):
    logits = torch.zeros(1, 9000, device=DEVICE)
    logits[0, [70, 4100, 4166]] = 1
    assert draw(kernels, logits, (0, ANY, 0, 1)).tolist() == [70]


@each_backend
@each_dtype
def test_logprobs_are_the_log_softmax_and_nan_where_that_is(kernels, dtype):
    logits, token_ids = 3 * randn(4, 5000, dtype=dtype), ints([[0, 4999, 7]] * 4).long()
    logits[1, 7:] = -torch.inf
    logits[2, 9], logits[3, 9] = torch.nan, torch.inf
    expected = logits.double().log_softmax(1).gather(1, token_ids).float()
    actual = kernels.logprobs(logits, token_ids)
    torch.testing.assert_close(actual[:3], expected[:3], atol=1e-5, rtol=0, equal_nan=True)
    assert not actual[3].isfinite().any()
