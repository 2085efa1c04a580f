"""LoRA on the 3-D parameters that hold every expert, in both layouts that PEFT has written.

Both pack the factors as A [experts * r, inputs] and B [outputs, r * experts], so that

    delta[e] = s * B[:, e::experts] @ A[e * r : (e + 1) * r]

Up to PEFT 0.19.0 inputs and outputs were exchanged, and that product is the delta's transpose.
A base that itself stores [experts, inputs, outputs] has the layout above under every release.
"""

from typing import NamedTuple

from packaging.version import InvalidVersion, Version
from torch import Tensor

from loramux.adapters.peft.config import AdapterConfig
from loramux.adapters.peft.factors import find_scale, take_factors
from loramux.adapters.peft.keys import Module, expert_parameters
from loramux.adapters.peft.remedies import MERGE, ONE_ADAPTER
from loramux.adapters.peft.scaling import Scaling
from loramux.adapters.weights import LowRank
from loramux.models.spec import ModelSpec, Site

_LAST_TRANSPOSED, _FIRST_UPRIGHT = Version("0.19.0"), Version("0.19.1")


class _Packed(NamedTuple):
    module: Module
    parameter: str
    sites: tuple[Site, ...]
    a: Tensor
    b: Tensor
    is_transposed: bool | None
    """None for a square weight, whose shapes fit either layout."""


def read_experts(
    modules: list[Module], config: AdapterConfig, scaling: Scaling, spec: ModelSpec
) -> dict[Site, LowRank]:
    """Unpack the modules that hold every expert into one delta for each expert and projection."""
    if not modules:
        return {}
    if config.use_dora or config.lora_bias:
        raise modules[0].refusal("holds experts, with use_dora or lora_bias", MERGE)
    packs = [_identify(module, spec) for module in modules]
    is_transposed = _settle_layout(packs, config.peft_version)
    deltas: dict[Site, LowRank] = {}
    for pack in packs:
        if pack.sites[0]._replace(expert=0) in deltas:
            raise pack.module.refusal("adapts its parameter twice", ONE_ADAPTER)
        lora_rank = len(pack.a) // spec.num_experts
        scale = find_scale(pack.module, pack.parameter, lora_rank, scaling)
        a = pack.a.unflatten(0, (spec.num_experts, lora_rank))
        b = pack.b.unflatten(1, (lora_rank, spec.num_experts)).permute(2, 0, 1)
        if is_transposed:
            a, b = b.mT, a.mT
        expert_as = a.unbind()
        dealt = spec.unstack([site._replace(expert=0) for site in pack.sites])
        for site, rows in zip(pack.sites, dealt, strict=True):
            for expert, expert_b in enumerate(b[:, rows].unbind()):
                delta = LowRank(expert_as[expert], expert_b, scale)
                deltas[Site(site.name, site.layer, expert)] = delta
    return deltas


def _identify(module: Module, spec: ModelSpec) -> _Packed:
    """Find the parameter by its shape: gate-up's and down's differ, even when transposed."""
    factors = take_factors(module)
    if factors is None:
        raise module.refusal("is saved whole", MERGE)
    a, b = factors
    found = (b.shape[0], a.shape[1])
    for parameter, sites in expert_parameters(module.path).items():
        shape = spec.shape(sites[0]._replace(expert=0))
        if shape is None:
            raise module.wrong_base("is not a module of the base")
        upright = (shape[0] * len(sites), shape[1])
        if spec.experts and spec.experts.is_stored_transposed:
            if found == upright and len(a) % spec.num_experts == 0:
                return _Packed(module, parameter, sites, a, b, is_transposed=False)
        elif found in (upright, upright[::-1]) and len(a) % spec.num_experts == 0:
            is_transposed = None if found[0] == found[1] else found != upright
            return _Packed(module, parameter, sites, a, b, is_transposed)
    raise module.wrong_base(
        f"has factors of shapes {list(a.shape)} and {list(b.shape)}, which fit none of its experts"
    )


def _settle_layout(packs: list[_Packed], peft_version: str) -> bool:
    """Whether the file is transposed: by any shape that tells, else by the PEFT that wrote it."""
    module = packs[0].module
    shown = {pack.is_transposed for pack in packs if pack.is_transposed is not None}
    if len(shown) > 1:
        raise module.refusal("mixes two layouts of expert factors", "Save the adapter again")
    if shown:
        return shown.pop()
    if not peft_version and packs[0].parameter.endswith("_linear.weight"):
        return True  # transformers 4's Granite, from before PEFT recorded its version
    try:
        version = Version(peft_version.partition("@")[0])
        if version <= _LAST_TRANSPOSED or version >= _FIRST_UPRIGHT:
            return version <= _LAST_TRANSPOSED
    except InvalidVersion:
        pass
    raise module.refusal(
        f"is square, and peft_version={peft_version!r} does not tell how its factors are laid out",
        "Set peft_version in the config to the release that saved the adapter",
    )
