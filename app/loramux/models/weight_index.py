"""Matching a checkpoint's tensors to the model's sites. Each must have a place, and the reverse.

This reads headers only, so a checkpoint that cannot be served is refused before any weight loads.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from loramux.errors import ModelError
from loramux.models.formats.readers.reader import Reader, StoredQuantized
from loramux.models.names import fused_expert_sites, is_needed, module_sites
from loramux.models.spec import EMBEDDING, HEAD, ModelSpec, Rows, Site
from loramux.models.stored import FLOATS, StoredModule, StoredTensor

Part = Literal["weight", "bias"]

# Derived from the config; or a calibrated scale for an FP8 cache, where ours has one for each key.
_UNUSED = re.compile(
    r".*(rotary_emb\.inv_freq|self_attn\.(\w+\.)?([qkv]|kv|prob|output)_(scale|zero_point))"
)
_OF_ALL_EXPERTS = re.compile(r"(?<=_proj)_(?=(bias|blocks|scales)$)")  # stands for a dot


class Location(NamedTuple):
    """Where a site's rows are. One tensor may stack several sites."""

    source: StoredTensor | StoredQuantized
    rows: Rows


Index = dict[tuple[Site, Part], Location]


def index_weights(tensors: Iterable[StoredTensor], spec: ModelSpec, reader: Reader | None) -> Index:
    modules: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor in tensors:
        if is_needed(tensor.key) and not _UNUSED.fullmatch(tensor.key):
            path, name = _split_key(tensor.key)
            if modules[path].setdefault(name, tensor) is not tensor:
                raise ModelError(f"The checkpoint holds {tensor.key} twice")
    index: Index = {}
    for path, own in modules.items():
        for address, location in _locate(path, own, spec, reader):
            if index.setdefault(address, location) is not location:
                raise ModelError(f"The checkpoint holds {address[0]} twice, once as {path}")
    # One table stands for both of a tied pair. Like transformers, keep both if both were saved.
    if spec.tied_head and (
        table := index.get((EMBEDDING, "weight")) or index.get((HEAD, "weight"))
    ):
        index.setdefault((EMBEDDING, "weight"), table)
        index.setdefault((HEAD, "weight"), table)
    for site in spec.sites():
        for part in ("weight", "bias") if spec.has_bias(site) else ("weight",):
            if (site, part) not in index:
                raise ModelError(f"The checkpoint lacks the tensor {site}.{part}")
    return index


def _split_key(key: str) -> tuple[str, str]:
    """Into the module's path and the tensor's own name, which may have dots too."""
    words = _OF_ALL_EXPERTS.sub(".", key).split(".")
    for end in range(len(words), 0, -1):
        path = ".".join(words[:end])
        if module_sites(path) or fused_expert_sites(path):
            return path, ".".join(words[end:]) or "weight"
    raise _no_place(key)


def _locate(
    path: str, tensors: dict[str, StoredTensor], spec: ModelSpec, reader: Reader | None
) -> Iterator[tuple[tuple[Site, Part], Location]]:
    if not (fused := fused_expert_sites(path)):
        yield from _locate_stack(path, module_sites(path), tensors, spec, reader)
        return
    for tensor in tensors.values():
        if spec.experts is None:
            raise _no_place(tensor.key)
        if tensor.shape[:1] != [spec.num_experts]:
            cause = f"the config implies {spec.num_experts} experts"
            raise ModelError(f"{tensor.key} has shape {tensor.shape}; {cause}")
    is_transposed = spec.experts is not None and spec.experts.is_stored_transposed
    for expert in range(spec.num_experts):
        own = {
            name: tensor.of_expert(expert, is_transposed and name == "weight")
            for name, tensor in tensors.items()
        }
        sites = [site._replace(expert=expert) for site in fused]
        yield from _locate_stack(path, sites, own, spec, reader)


def _locate_stack(
    path: str,
    sites: Sequence[Site],
    tensors: dict[str, StoredTensor],
    spec: ModelSpec,
    reader: Reader | None,
) -> Iterator[tuple[tuple[Site, Part], Location]]:
    if spec.is_unused(sites[0]):
        return
    shapes = [shape for site in sites if (shape := spec.shape(site))]
    if len(shapes) < len(sites):
        raise _no_place(next(iter(tensors.values())).key)
    height, width = sum(shape[0] for shape in shapes), shapes[0][1:]

    sources: dict[Part, StoredTensor | StoredQuantized] = {}
    module = StoredModule(path, (height, width[0]), tensors) if len(width) == 1 else None
    if reader and module and (quantized := reader.open(module)):
        sources["weight"] = quantized
    elif weight := tensors.pop("weight", None):
        weight.expect(FLOATS, [height, *width])
        sources["weight"] = weight
    if bias := tensors.pop("bias", None):
        if spec.has_bias(sites[0]):
            bias.expect(FLOATS, [height])
            sources["bias"] = bias
        elif bias.read(torch.device("cpu")).any():  # older GPTQ files give every layer one of zeros
            raise _no_place(bias.key)
    if tensors:
        hint = "" if reader else ". If it is quantised, config.json lacks its quantization_config"
        raise _no_place(next(iter(tensors.values())).key, hint)

    for part, source in sources.items():
        for site, rows in zip(sites, spec.unstack(sites), strict=True):
            yield (site, part), Location(source, rows)


def _no_place(key: str, hint: str = "") -> ModelError:
    return ModelError(f"The checkpoint's tensor {key} has no place in this config's model{hint}")
