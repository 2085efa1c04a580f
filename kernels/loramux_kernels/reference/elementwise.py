"""PyTorch references for the kernels that work row by row."""

import torch
from torch import Tensor
from torch.nn import functional

from loramux_kernels.operands import (
    FP8,
    FP8_HEADROOM,
    FP8_MAX,
    Activation,
    Activations,
    Branch,
    Product,
    RmsNorm,
)


def evaluate(product: Product) -> Tensor:
    """In float32."""
    x = product.base.float() if product.base.dim() == 2 else product.base.float().sum(1)
    if product.row_scales is not None and product.column_scales is not None:
        x = x * (FP8_HEADROOM * product.row_scales[:, None]) * product.column_scales
    bias, rows = product.bias, product.bias_rows
    for term in (bias if bias is None or rows is None else bias[rows], product.delta):
        x = x if term is None else x + term
    return x


def finish_product(product: Product) -> Tensor:
    return evaluate(product).to(product.base.dtype)


def combine_experts(outputs: Product, places: Tensor, shares: Tensor) -> Tensor:
    return (evaluate(outputs)[places] * shares[..., None]).sum(1).to(outputs.base.dtype)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each vector along the last dimension."""
    scales = x.float().abs().amax(-1).clamp(min=1e-12) / FP8_MAX
    return (x.float() * (1 / scales[..., None])).to(FP8), scales


def quantize_rows(x: Tensor) -> Activations:
    return Activations(x, *round_to_fp8(x))


def rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, norm: RmsNorm | None) -> Tensor:
    """`x` is float32 [rows, width] or [rows, heads, head_dim]."""
    if norm is None:
        return x
    weight = norm.weight.float() + norm.offset if norm.offset else norm.weight
    return rms(x, norm.eps) * (weight if x.dim() == 2 else weight[..., None, :])


def add_rms_norm(
    residual: Tensor, branch: Branch | None, norm: RmsNorm | None, with_fp8: bool
) -> Activations:
    if branch is not None:
        added = rms_norm(evaluate(branch.product), branch.norm)
        total = torch.add(residual, added, alpha=branch.scale)
        residual.copy_(total if branch.stream_scale == 1 else total * branch.stream_scale)
    normed = rms_norm(residual.float(), norm).to(residual.dtype, copy=norm is None)
    return quantize_rows(normed) if with_fp8 else Activations(normed)


def _gate(gate: Tensor, values: Tensor, activation: Activation) -> Tensor:
    if limit := activation.limit:
        gate, values = gate.clamp(max=limit), values.clamp(-limit, limit) + 1
    match activation.function:
        case "silu" if activation.sharpness == 1:
            return functional.silu(gate) * values
        case "silu":
            return gate * torch.sigmoid(activation.sharpness * gate) * values
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * values
        case "sigmoid":
            return gate.sigmoid() * values


def activate_and_multiply(gate_up: Product, activation: Activation) -> Activations:
    gate, up = evaluate(gate_up).chunk(2, dim=1)
    return Activations(_gate(gate, up, activation).to(gate_up.base.dtype))


def gate_heads(
    heads: Tensor,
    norm: RmsNorm | None,
    gates: Product,
    activation: Activation,
    first_column: int,
    head_stride: int,
) -> Tensor:
    _, num_heads, head_dim = heads.shape
    by_head = evaluate(gates)[:, first_column:].unfold(1, head_dim, head_stride)[:, :num_heads]
    return _gate(by_head, rms_norm(heads.float(), norm), activation).to(heads.dtype).flatten(1)
