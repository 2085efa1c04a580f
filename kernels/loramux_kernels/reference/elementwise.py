"""PyTorch references for the kernels that work row by row."""

import torch
from torch import Tensor
from torch.nn import functional


def with_delta(x: Tensor, delta: Tensor | None) -> Tensor:
    return x.float() if delta is None else x.float() + delta


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def add_rms_norm(
    residual: Tensor,
    branch: Tensor | None,
    delta: Tensor | None,
    branch_scale: float,
    weight: Tensor,
    eps: float,
) -> Tensor:
    if branch is not None:
        residual.copy_(torch.add(residual, with_delta(branch, delta), alpha=branch_scale))
    return rms_norm(residual.float(), weight, eps).to(residual.dtype)


def silu_and_multiply(gate_up: Tensor, delta: Tensor | None) -> Tensor:
    gate, up = with_delta(gate_up, delta).chunk(2, dim=1)
    return (functional.silu(gate) * up).to(gate_up.dtype)
