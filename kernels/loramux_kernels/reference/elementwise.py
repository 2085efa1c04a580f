"""PyTorch references for the kernels that work row by row."""

import torch
from torch import Tensor
from torch.nn import functional

from loramux_kernels.operands import FP8, FP8_HEADROOM, FP8_MAX, Activations, Product


def evaluate(product: Product) -> Tensor:
    """In float32."""
    x = product.base.float() if product.base.dim() == 2 else product.base.float().sum(1)
    if product.row_scales is not None and product.column_scales is not None:
        x = x * (FP8_HEADROOM * product.row_scales[:, None]) * product.column_scales
    for term in (product.bias, product.delta):
        x = x if term is None else x + term
    return x


def finish_product(product: Product) -> Tensor:
    return evaluate(product).to(product.base.dtype)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each vector along the last dimension."""
    scales = x.float().abs().amax(-1).clamp(min=1e-12) / FP8_MAX
    return (x.float() * (1 / scales[..., None])).to(FP8), scales


def quantize_rows(x: Tensor) -> Activations:
    return Activations(x, *round_to_fp8(x))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def add_rms_norm(
    residual: Tensor,
    branch: Product | None,
    branch_scale: float,
    weight: Tensor,
    eps: float,
    with_fp8: bool,
) -> Activations:
    if branch is not None:
        residual.copy_(torch.add(residual, evaluate(branch), alpha=branch_scale))
    normed = rms_norm(residual.float(), weight, eps).to(residual.dtype)
    return quantize_rows(normed) if with_fp8 else Activations(normed)


def silu_and_multiply(gate_up: Product) -> Activations:
    gate, up = evaluate(gate_up).chunk(2, dim=1)
    return Activations((functional.silu(gate) * up).to(gate_up.base.dtype))
