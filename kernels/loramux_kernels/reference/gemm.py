"""PyTorch references for the base model's product."""

from torch import Tensor
from torch.nn import functional


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (x.is_cpu and 1 < len(x) <= 64):
        return functional.linear(x, weight, bias)
    # This way round, MKL on an AMD EPYC took half the time for 4 rows and a fifth less for 16, but
    # half as long again for 512.
    product = (weight @ x.T).T.contiguous()
    return product if bias is None else product.add_(bias)
