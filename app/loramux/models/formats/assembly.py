"""Joining a projection's matrices (q, k and v; or each expert's gate and up) into one `Weight`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from loramux.errors import ModelError
from loramux.models.formats.quantized import WHOLE_ROW, Quantized
from loramux.models.formats.weight import (
    DenseWeight,
    PackedWeight,
    ReorderedWeight,
    SideBySideWeight,
    Weight,
)
from loramux.models.layout import Projection, length
from loramux.models.spec import Site
from loramux_kernels.interface import Kernels
from loramux_kernels.operands import FP8, NIBBLE_BLOCK, QuantizedWeight, pack_nibbles

_LEAST_FP8_GROUP = 32  # the depth of one FP8 tensor-core instruction


class _Piece(NamedTuple):
    """One matrix, with its codes packed."""

    matrix: Quantized
    num_inputs: int
    inputs: Tensor | None
    """The input that each column stands for, if they were sorted."""


def assemble(
    projection: Projection,
    read: Callable[[Site, slice, slice], Tensor | Quantized],
    kernels: Kernels,
    device: torch.device,
    dtype: torch.dtype,
) -> Weight:
    """`read` gives some rows and columns of a site. Only one is held unpacked at a time."""

    def load(site: Site, rows: slice) -> Tensor | _Piece:
        stored = read(site, rows, projection.inputs)
        return stored.to(device, dtype) if isinstance(stored, Tensor) else _pack(stored)

    slices = []  # [slice][expert]
    for site, rows in zip(projection.sites, projection.outputs, strict=True):
        sites = [site._replace(expert=each) for each in range(projection.num_experts)] or [site]
        slices.append(_sort_alike([load(each, rows) for each in sites]))
        if len(set(map(_format_of, slices[-1]))) > 1:
            raise ModelError(
                f"The experts' {site.name} in layer {site.layer} are not all quantised alike, and "
                "they run as one product. Quantise all of a layer's experts, or none"
            )
    has_fp8 = kernels.multiplies_fp8(device) and dtype != torch.float32

    def join(slices: Sequence[Sequence[Tensor | _Piece]]) -> Weight:
        return _join(slices, kernels, has_fp8, projection)

    if all(_can_fuse(*pair) for own in slices[1:] for pair in zip(slices[0], own, strict=True)):
        return join(slices)
    return SideBySideWeight(kernels, [join([own]) for own in slices])


def _pack(matrix: Quantized) -> _Piece:
    inputs = None
    if matrix.scattered_groups is not None:
        matrix, inputs = matrix.gather_groups()
    codes = (
        pack_nibbles(matrix.codes) if matrix.codes.dtype == torch.uint8 else matrix.codes.clone()
    )
    return _Piece(dataclasses.replace(matrix, codes=codes), matrix.codes.shape[1], inputs)


def _sort_alike(experts: list[Tensor | _Piece]) -> list[Tensor | _Piece]:
    """Under `desc_act`, an expert that calibration never reached keeps its inputs in order."""
    pieces = [each for each in experts if isinstance(each, _Piece)]
    if len({each.inputs is None for each in pieces}) < 2:
        return experts
    size = math.gcd(*(each.matrix.group_size for each in pieces))

    def as_sorted(piece: _Piece) -> _Piece:
        matrix, num_inputs, inputs = piece
        columns = torch.arange(num_inputs, device=matrix.codes.device)
        matrix = matrix.regroup(columns[::size] // matrix.group_size, size)
        return _Piece(matrix, num_inputs, columns if inputs is None else inputs)

    return [as_sorted(each) if isinstance(each, _Piece) else each for each in experts]


def _format_of(piece: Tensor | _Piece) -> object:
    if isinstance(piece, Tensor):
        return None
    matrix = piece.matrix
    kinds = matrix.codes.dtype, matrix.scales.dtype, matrix.zeros is None, piece.inputs is None
    return *kinds, matrix.group_size, matrix.table, matrix.takes_fp8


def _can_fuse(first: Tensor | _Piece, second: Tensor | _Piece) -> bool:
    if _format_of(first) != _format_of(second):
        return False
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return True
    return first.inputs is None or second.inputs is None or torch.equal(first.inputs, second.inputs)


def _join(
    slices: Sequence[Sequence[Tensor | _Piece]],
    kernels: Kernels,
    has_fp8: bool,
    projection: Projection,
) -> Weight:
    in_order = [piece for expert in zip(*slices, strict=True) for piece in expert]
    experts = (projection.num_experts,) if projection.num_experts else ()

    def stacked(tensors: list[Tensor]) -> Tensor:
        """[experts if any, outputs, ...]. Sorted inputs leave some experts narrower than others."""
        width = max(tensor.shape[1] for tensor in tensors)
        widened = [t if t.shape[1] == width else pad(t, (0, width - t.shape[1])) for t in tensors]
        return torch.cat(widened).view(*experts, -1, width)

    pieces = [piece for piece in in_order if isinstance(piece, _Piece)]
    if not pieces:
        return DenseWeight(
            kernels, stacked([each for each in in_order if isinstance(each, Tensor)])
        )
    matrices = [piece.matrix for piece in pieces]
    first, zeros = matrices[0], [each.zeros for each in matrices if each.zeros is not None]
    global_scales = [
        torch.full_like(each.scales[:, :1], each.global_scale, dtype=torch.float32)
        for each in matrices
    ]
    packed = QuantizedWeight(
        codes=stacked([each.codes for each in matrices]),
        num_inputs=max(piece.num_inputs for piece in pieces),
        group_size=first.group_size,
        scales=stacked([each.scales for each in matrices]).mT.contiguous(),
        zeros=stacked(zeros).mT.contiguous() if zeros else None,
        row_scales=stacked(global_scales)[..., 0],
        table=first.table,
    )
    takes_fp8 = has_fp8 and first.takes_fp8 and first.codes.dtype == FP8
    weight = PackedWeight(
        kernels, _simplify(packed), takes_fp8 and first.group_size >= _LEAST_FP8_GROUP
    )
    orders = [piece.inputs[None] for piece in pieces[:: len(slices)] if piece.inputs is not None]
    if not orders:
        return weight
    return ReorderedWeight(weight, stacked(orders).squeeze(-2), length(projection.inputs))


def _simplify(weight: QuantizedWeight) -> QuantizedWeight:
    """Leave out what has no effect and store once what repeats, so that kernels read less."""
    scales, zeros, row_scales = weight.scales, weight.zeros, weight.row_scales
    assert scales is not None and row_scales is not None
    zeros = zeros if zeros is not None and zeros.any() else None
    if zeros is None and weight.group_size == WHOLE_ROW:
        row_scales = row_scales * scales[..., 0, :].float()
        return dataclasses.replace(weight, scales=None, zeros=None, row_scales=row_scales)
    if weight.group_size >= NIBBLE_BLOCK:
        scales = scales.float()  # Triton fetches ahead only what is at least four bytes wide
    run = math.gcd(weight.num_outputs, NIBBLE_BLOCK) if weight.codes.dtype == FP8 else 1
    while run > 1 and not torch.equal(scales, scales[..., ::run].repeat_interleave(run, dim=-1)):
        run //= 2
    return dataclasses.replace(
        weight,
        scales=scales[..., ::run].contiguous(),
        zeros=zeros,
        row_scales=row_scales if (row_scales != 1).any() else None,
    )
