"""Sorts a weight file's tensors by the module of the base that each belongs to.

A key is a prefix, a module's path and the tensor's role in that module:

    base_model.model.  model.layers.0.self_attn.q_proj  .lora_A.weight
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from loramux.adapters.files import refusal
from loramux.adapters.peft.remedies import ONE_ADAPTER
from loramux.adapters.peft.unknown_keys import explain_unknown_key
from loramux.errors import AdapterError
from loramux.models.names import fused_expert_sites, is_in_tower, module_sites
from loramux.models.spec import EMBEDDING, HEAD, Site

Role = Literal[
    "lora_A",
    "lora_B",
    "lora_B.bias",
    "lora_magnitude_vector",
    "trainable_tokens_delta",
    "weight",
    "bias",
    "base_layer.weight",
    "modules_to_save.weight",
]

_MAX_KEY_LENGTH = 300
# What torch.compile, activation checkpointing, FSDP and DDP leave in a key, then PEFT's prefix.
_WRAPPERS = re.compile(r"\b(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PREFIX = re.compile(r"(?:module\.)?(?:base_model\.model\.)?")
_TINKER_HEAD = "model.unembed_tokens"  # like lm_head, it leaves a tied embedding alone
_TRAINING_AID = re.compile(r"\.lora_(?:velora|monteclora)_")
_NAME = r"(?:\.(?!weight$|bias$)(?P<name>[^.]+))?"  # the adapter's name, if still in the key
_ENDINGS: dict[str, Role] = {
    rf"lora_A{_NAME}\.weight": "lora_A",
    rf"lora_B{_NAME}\.weight": "lora_B",
    rf"lora_B{_NAME}\.bias": "lora_B.bias",
    rf"(?<=embed_tokens\.)lora_embedding_A{_NAME}": "lora_A",
    rf"(?<=embed_tokens\.)lora_embedding_B{_NAME}": "lora_B",
    rf"lora_magnitude_vector{_NAME}(?:\.weight)?": "lora_magnitude_vector",
    rf"token_adapter\.trainable_tokens_delta{_NAME}": "trainable_tokens_delta",
    r"(?:(?:token_adapter\.)?base_layer|original_module)\.weight": "base_layer.weight",
    rf"modules_to_save{_NAME}\.weight": "modules_to_save.weight",
    r"(?:base_layer\.)?bias": "bias",
    r"weight": "weight",
}
_KEY_FORMS = [(re.compile(rf"(?P<path>.+?)\.{end}"), role) for end, role in _ENDINGS.items()]


@dataclass
class Module:
    """What the weight file holds for one module of the base."""

    file: str
    path: str
    sites: tuple[Site, ...]
    """More than one for a stacked module; none for a module that holds every expert."""
    tensors: dict[Role, Tensor] = field(default_factory=dict)
    """Readers take out what they use. Anything left over refuses the adapter."""

    def take(self, role: Role, *shape: int) -> Tensor | None:
        """Remove a tensor, if there is one, and check that it has the base's `shape`."""
        tensor = self.tensors.pop(role, None)
        if tensor is not None and tensor.shape != shape:
            raise self.wrong_base(f"has a {role} of shape {list(tensor.shape)}, not {list(shape)}")
        return tensor

    def refusal(self, cause: str, remedy: str) -> AdapterError:
        return refusal(self.file, f"{self.path} {cause}", remedy)

    def wrong_base(self, cause: str) -> AdapterError:
        return self.refusal(cause, "It does not fit this base; serve the model it was trained on")


class _Key(NamedTuple):
    path: str
    sites: tuple[Site, ...]
    role: Role
    adapter_name: str | None


def nest_in_model(tensors: dict[str, Tensor], file: str) -> dict[str, Tensor]:
    """Give the keys of a bare decoder the `model.` that they would have under a head."""
    nested: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        longer = f"model.{unwrap_key(key)}"
        fits = len(longer) <= _MAX_KEY_LENGTH and _parse_key(longer) is not None
        if nested.setdefault(longer if fits else key, tensor) is not tensor:
            raise refusal(file, f"it holds {longer[:_MAX_KEY_LENGTH]} twice", ONE_ADAPTER)
    return nested


def drop_towers(tensors: dict[str, Tensor], file: str) -> tuple[dict[str, Tensor], int]:
    """The tensors that text passes through, and the number of the others."""
    kept = {
        key: tensor for key, tensor in tensors.items() if not _is_of_tower(key[:_MAX_KEY_LENGTH])
    }
    if tensors and not kept:
        cause = "it adapts only the towers for images or sound, which are not served"
        raise refusal(file, cause, "Train the language model's layers too")
    return kept, len(tensors) - len(kept)


def group_by_module(tensors: dict[str, Tensor], file: str) -> list[Module]:
    """Sort every tensor under its module, refusing any key that is not understood."""
    modules: dict[str, Module] = {}
    adapter_names, unknown = set(), []
    for key, tensor in tensors.items():
        parsed = _parse_key(key) if len(key) <= _MAX_KEY_LENGTH else None
        if parsed is None:
            if not _TRAINING_AID.search(key):
                unknown.append(key[:_MAX_KEY_LENGTH])
            continue
        if parsed.path not in modules:
            modules[parsed.path] = Module(file, parsed.path, parsed.sites)
        module = modules[parsed.path]
        earlier = module.tensors.setdefault(parsed.role, tensor)
        if earlier is not tensor and not torch.equal(earlier.double(), tensor.double()):
            raise module.refusal(f"has two different {parsed.role}", ONE_ADAPTER)
        adapter_names.add(parsed.adapter_name)
    if unknown or not modules:
        raise _refuse_unknown(sorted(unknown or tensors), len(tensors), file)
    if len(names := sorted(filter(None, adapter_names))) > 1:
        raise refusal(file, f"it mixes the adapters {names[:5]}", ONE_ADAPTER)
    return list(modules.values())


def _refuse_unknown(keys: list[str], num_tensors: int, file: str) -> AdapterError:
    cause, remedy = explain_unknown_key(
        _WRAPPERS.sub("", keys[0]), lambda key: _parse_key(key) is not None
    )
    count = f"{len(keys)} of its {num_tensors} tensors belong to no module of the base"
    return refusal(file, f"{count}, such as {keys[0]}. {cause}", remedy)


def unwrap_key(key: str) -> str:
    return _PREFIX.sub("", _WRAPPERS.sub("", key), count=1)


@lru_cache(maxsize=2**16)
def _is_of_tower(key: str) -> bool:
    return is_in_tower(unwrap_key(key))


@lru_cache(maxsize=2**16)  # the adapters of one base have the same keys
def _parse_key(key: str) -> _Key | None:
    plain = unwrap_key(key)
    for form, role in _KEY_FORMS:
        if found := form.fullmatch(plain):
            path = found["path"]
            sites = (HEAD,) if path == _TINKER_HEAD else module_sites(path)
            if sites == (EMBEDDING,) and re.search(r"\.lora_[AB]\.", plain):
                return None  # an embedding's factors have other names
            if sites or expert_parameters(path):
                return _Key(path, sites, role, found.groupdict().get("name"))
            return None
    return None


def expert_parameters(path: str) -> dict[str, tuple[Site, ...]]:
    """The 3-D parameters that keys under `path` may adapt, each with the sites of its rows."""
    if sites := fused_expert_sites(path):
        return {f"{path}.weight": sites}
    # PEFT leaves the parameter's name out, and nests the first one's wrapper in the second's.
    owner = path.removesuffix(".base_layer")
    parameters = (f"{owner}.gate_up_proj", f"{owner}.down_proj")
    return {name: sites for name in parameters if (sites := fused_expert_sites(name))}
