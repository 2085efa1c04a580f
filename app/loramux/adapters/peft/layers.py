"""Reads what an adapter does to one linear layer or norm: LoRA, DoRA, a bias, a saved weight."""

import torch
from torch import Tensor

from loramux.adapters.peft.config import AdapterConfig
from loramux.adapters.peft.factors import dora_gain, take_delta, take_vector
from loramux.adapters.peft.keys import Module
from loramux.adapters.peft.remedies import MERGE
from loramux.adapters.peft.scaling import Scaling
from loramux.adapters.weights import AdapterWeights, LowRank
from loramux.models.checkpoint import Checkpoint


def read_layer(
    module: Module, config: AdapterConfig, scaling: Scaling, base: Checkpoint, into: AdapterWeights
) -> None:
    """Add one module to `into`. A fused one, like qkv_proj, is split into parts that share A."""
    shapes = [shape for site in module.sites if (shape := base.spec.shape(site))]
    if len(shapes) != len(module.sites):
        raise module.wrong_base("is not a module of the base")
    height = sum(shape[0] for shape in shapes)

    def split(tensor: Tensor | None) -> list[Tensor | None]:
        if tensor is None or len(shapes) == 1:
            return [tensor] * len(shapes)
        return [tensor[rows] for rows in base.spec.unstack(module.sites)]

    weight = _take_weight(module, height, *shapes[0][1:])
    is_constant = base.spec.is_constant(module.sites[0])
    if len(shapes[0]) == 1 and not is_constant:
        if weight is not None:
            into.norms[module.sites[0]] = weight
        return
    for site, part in zip(module.sites, split(weight), strict=True):
        if part is not None and not torch.equal(part.float(), base.read(site).cpu().float()):
            raise module.refusal("is saved whole and differs from the base's", MERGE)
    if is_constant:
        if module.tensors:
            raise module.refusal("cannot be adapted: it is not a linear layer or a norm", MERGE)
        return

    bias = module.take("bias", height)
    for site, part in zip(module.sites, split(bias), strict=True):
        if part is not None:
            if site.expert is not None:
                raise module.refusal("is an expert, with a saved bias", MERGE)
            if not base.spec.has_bias(site):
                raise module.wrong_base("has a saved bias, where the base has none")
            into.biases[site] = part

    delta = take_delta(module, (height, shapes[0][1]), config, scaling)
    if delta is None:
        return
    if module.sites[0].expert is not None and (config.use_dora or config.lora_bias):
        raise module.refusal("is an expert, with use_dora or lora_bias", MERGE)
    magnitude = take_vector(module, "lora_magnitude_vector", height, "use_dora", config.use_dora)
    lora_bias = take_vector(module, "lora_B.bias", height, "lora_bias", config.lora_bias)
    for site, b, site_magnitude, site_lora_bias in zip(
        module.sites, split(delta.b), split(magnitude), split(lora_bias), strict=True
    ):
        assert b is not None
        into.deltas[site] = LowRank(delta.a, b, delta.scale)
        if site_magnitude is not None:
            into.magnitudes[site] = site_magnitude
            # Each shard works out the gains from the weights that it holds. A row that would stop
            # it has a B of zeros, and PEFT starts a magnitude at its row's norm.
            if (~b.any(1) & (site_magnitude == 0)).any():
                dora_gain(module, site_magnitude, base.read(site), into.deltas[site])
        if site_lora_bias is not None:
            if site not in into.biases and base.spec.has_bias(site):
                into.biases[site] = base.read(site, "bias").cpu()
            earlier = into.biases[site].float() if site in into.biases else 0.0
            into.biases[site] = earlier + delta.scale * site_lora_bias.float()


def _take_weight(module: Module, *shape: int) -> Tensor | None:
    """The weight in force. PEFT may save the frozen original beside its trained copy."""
    trained = module.take("modules_to_save.weight", *shape)
    plain = module.take("weight", *shape)
    original = module.take("base_layer.weight", *shape)
    return next((weight for weight in (trained, plain, original) if weight is not None), None)
