"""Rotary position embeddings, as a table of cosines and sines for each kind of scaling."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class RopeSpec:
    parameters: Mapping[str, Any]
    """transformers' `rope_parameters`."""
    rotary_dim: int
    """How many of a head's dimensions rotate."""
    max_positions: int

    @property
    def long_threshold(self) -> int | None:
        """The length past which LongRoPE rotates a whole sequence by other frequencies."""
        if self.parameters["rope_type"] != "longrope":
            return None
        return int(self.parameters["original_max_position_embeddings"])

    def switched_off(self) -> "RopeSpec":
        """For a layer without positions (NoPE): every angle is 0."""
        parameters = {"rope_type": "proportional", "rope_theta": 1.0, "partial_rotary_factor": 0}
        return RopeSpec(parameters, self.rotary_dim, self.max_positions)


# Each rule maps unscaled frequencies to scaled ones, and a gain on the cosines and sines.
_Scaled = tuple[Tensor, float]


def _linear(frequencies: Tensor, spec: RopeSpec) -> _Scaled:
    return frequencies / spec.parameters["factor"], 1.0


def _llama3(frequencies: Tensor, spec: RopeSpec) -> _Scaled:
    rope = spec.parameters
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, kept), 1.0


def _yarn(frequencies: Tensor, spec: RopeSpec) -> _Scaled:
    rope, stretch = spec.parameters, _stretch(spec)

    def pair_that_turns(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return spec.rotary_dim / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(stretch, 1))

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, spec.rotary_dim - 1)
    stretched = ((torch.arange(len(frequencies)) - first) / ((last - first) or 1e-3)).clamp(0, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default_gain = gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    else:
        default_gain = gain(1)
    scaled = torch.lerp(frequencies, frequencies / stretch, stretched)
    return scaled, rope.get("attention_factor") or default_gain


def _longrope(frequencies: Tensor, spec: RopeSpec) -> _Scaled:
    rope = spec.parameters
    factors = torch.tensor([rope["short_factor"], rope["long_factor"]])
    growth = math.log(max(_stretch(spec), 1), rope["original_max_position_embeddings"])
    return frequencies / factors, rope.get("attention_factor") or math.sqrt(1 + growth)


def _proportional(frequencies: Tensor, spec: RopeSpec) -> _Scaled:
    """Only the fastest pairs turn. Unlike in partial rotary, pairs still span the whole head."""
    num_turning = int(spec.parameters.get("partial_rotary_factor", 1.0) * spec.rotary_dim // 2)
    turns = torch.arange(len(frequencies)) < num_turning
    return frequencies * turns / spec.parameters.get("factor", 1.0), 1.0


def _stretch(spec: RopeSpec) -> float:
    original = spec.parameters["original_max_position_embeddings"]
    return float(spec.parameters.get("factor") or spec.max_positions / original)


SCALING_RULES: dict[str, Callable[[Tensor, RopeSpec], _Scaled]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def query_gains(spec: RopeSpec, num_positions: int) -> Tensor | None:
    """Llama 4's sharpening of far positions, float32 [num_positions]. None if all would be 1."""
    beta = spec.parameters.get("llama_4_scaling_beta")
    original = spec.parameters.get("original_max_position_embeddings", num_positions)
    if not beta or num_positions <= original:
        return None
    gains: Tensor = 1 + beta * torch.log1p((torch.arange(num_positions) // original).float())
    return gains


def rope_table(spec: RopeSpec, num_positions: int) -> Tensor:
    """Return float32 [num_positions, rotary_dim]: each position's cosines, then its sines.

    LongRoPE's table is twice as tall, with the rows for long sequences second.
    """
    exponents = torch.arange(0, spec.rotary_dim, 2, dtype=torch.float32) / spec.rotary_dim
    unscaled = 1.0 / spec.parameters["rope_theta"] ** exponents
    frequencies, gain = SCALING_RULES[spec.parameters["rope_type"]](unscaled, spec)
    positions = torch.arange(num_positions, dtype=torch.float32)
    angles = (positions[:, None] * frequencies.view(-1, 1, len(unscaled))).flatten(0, 1)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain
