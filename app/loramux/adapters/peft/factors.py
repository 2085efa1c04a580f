"""Takes a module's LoRA factors A and B, and checks them against the config and the base.

DoRA's magnitudes become a gain, one fixed factor for each output, so serving needs no norm.
"""

import torch
from torch import Tensor

from loramux.adapters import dora
from loramux.adapters.files import CONFIG
from loramux.adapters.peft.config import AdapterConfig
from loramux.adapters.peft.keys import Module, Role
from loramux.adapters.peft.remedies import MERGE, SAME_RUN
from loramux.adapters.peft.scaling import Scaling
from loramux.adapters.weights import MAX_LORA_RANK, LowRank


def take_factors(module: Module) -> tuple[Tensor, Tensor] | None:
    """Remove A and B, if the module has them, as two matrices that can be multiplied."""
    a, b = module.tensors.pop("lora_A", None), module.tensors.pop("lora_B", None)
    if a is None and b is None:
        return None
    if a is None or b is None:
        present, absent = ("lora_B", "lora_A") if a is None else ("lora_A", "lora_B")
        raise module.refusal(f"has a {present} but no {absent}", "Save the adapter again, whole")
    if a.ndim != 2 or b.ndim != 2 or a.shape[0] != b.shape[1]:
        raise module.refusal(
            f"has factors of shapes {list(a.shape)} and {list(b.shape)}, which do not multiply",
            "Gather the full state dict, then save it",
        )
    return a, b


def find_scale(module: Module, path: str, lora_rank: int, scaling: Scaling) -> float:
    """The scale at `path`, provided that the config expects the rank that the tensors have."""
    if lora_rank > MAX_LORA_RANK:
        cause = f"has rank {lora_rank}, over the limit of {MAX_LORA_RANK}"
        raise module.refusal(cause, MERGE)
    expected, scale = scaling.at(path)
    if lora_rank != expected:
        cause = f"has rank {lora_rank}, but {CONFIG} says r={expected}, so its scale is unknown"
        raise module.refusal(cause, SAME_RUN)
    if abs(scale) > torch.finfo(torch.float32).max:
        raise module.refusal(f"has a scale of {scale:g}, too large for a float", SAME_RUN)
    return scale


def take_delta(
    module: Module, shape: tuple[int, int], config: AdapterConfig, scaling: Scaling
) -> LowRank | None:
    """Remove the delta of a weight of `shape`, [outputs, inputs]."""
    factors = take_factors(module)
    if factors is None:
        return None
    a, b = factors
    if (b.shape[0], a.shape[1]) != shape:
        raise module.wrong_base(
            f"has factors for a weight of shape {[b.shape[0], a.shape[1]]}, not {list(shape)}"
        )
    # Patterns see the parameter's path, not the module's, when that is what was targeted.
    parameter = f"{module.path}.weight"
    targeted = any(f".{parameter}".endswith(f".{name}") for name in config.target_parameters)
    path = parameter if targeted else module.path
    return LowRank(a, b, find_scale(module, path, a.shape[0], scaling))


def take_vector(module: Module, role: Role, width: int, option: str, is_on: bool) -> Tensor | None:
    """Remove a vector that comes with every pair of factors if, and only if, `option` is on."""
    vector = module.take(role, width)
    if (vector is not None) != is_on:
        cause = f"has {'no' if is_on else 'a'} {role}, but {CONFIG} says {option}={is_on}"
        raise module.refusal(cause, SAME_RUN)
    return vector


def dora_gain(module: Module, magnitude: Tensor, weight: Tensor, delta: LowRank) -> Tensor:
    """`magnitude / rownorm(W + s BA)`, for `weight` [outputs, inputs]."""
    squares = dora.squared_row_norms(lambda start, stop: weight[start:stop], delta)
    gain = magnitude.float() / squares.sqrt()
    if not gain.isfinite().all():
        raise module.refusal(dora.ZERO_ROW, dora.REMEDY)
    return gain
