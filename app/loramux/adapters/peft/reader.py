"""From a PEFT folder to `AdapterWeights`. Every tensor is used, or the adapter is refused."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loramux.adapters.files import (
    CONFIG,
    CONFIG_AND_WEIGHTS,
    MEDUSA_FILES,
    list_adapter_files,
    refusal,
)
from loramux.adapters.peft.classifier import take_score
from loramux.adapters.peft.config import AdapterConfig, find_task, read_config
from loramux.adapters.peft.experts import read_experts
from loramux.adapters.peft.folded_scales import refuse_unfolded_norms
from loramux.adapters.peft.keys import Module, drop_towers, group_by_module, nest_in_model
from loramux.adapters.peft.layers import read_layer
from loramux.adapters.peft.medusa import read_medusa
from loramux.adapters.peft.remedies import SAME_RUN
from loramux.adapters.peft.scaling import Scaling
from loramux.adapters.peft.tables import drops_tokens
from loramux.adapters.peft.vocabulary import read_vocabulary
from loramux.adapters.peft.weight_file import read_tensors
from loramux.adapters.stored_files import local_folder
from loramux.adapters.weights import AdapterWeights
from loramux.errors import AdapterError
from loramux.models.checkpoint import Checkpoint
from loramux.models.spec import EMBEDDING, HEAD


def read_adapter(location: str, base: Checkpoint, *, check_values: bool = True) -> AdapterWeights:
    """Read the adapter in a folder or in a store, or raise `AdapterError` with the cause.

    Tensors are views of the file wherever they can be, so it must not be rewritten in place while
    they live. The base's weights are read only for `lora_bias`, tensors saved whole, and DoRA on
    the embedding or the head.
    `check_values=False` skips the search for NaN, for a version that the store has checked.
    """
    with open_adapter(location, base, check_values=check_values) as weights:
        return weights


@contextmanager
def open_adapter(
    location: str, base: Checkpoint, *, check_values: bool = True
) -> Iterator[AdapterWeights]:
    """`read_adapter`, for long work on the weights: a store's checksums are compared meanwhile.

    Leaving the block may raise `DamagedAdapterError`, so use its results only after it.
    """
    with local_folder(location, CONFIG_AND_WEIGHTS) as folder:
        try:
            weights = _read_folder(folder, location, base, check_values)
        except OSError as error:
            raise AdapterError(f"The adapter at {location} cannot be read: {error}") from None
        yield weights


def _read_folder(folder: Path, label: str, base: Checkpoint, check_values: bool) -> AdapterWeights:
    names, weights = (
        list_adapter_files(folder, label),
        AdapterWeights(vocab_size=base.spec.vocab_size),
    )
    if CONFIG in names:
        weights = _read_lora(folder, names[1], base, check_values)
    for file in set(names).intersection(MEDUSA_FILES):
        heads = read_medusa(folder / file, base.spec, check_values)
        weights = dataclasses.replace(weights, medusa=heads)
    return weights


def _read_lora(folder: Path, file: str, base: Checkpoint, check_values: bool) -> AdapterWeights:
    config = read_config(folder)
    tensors, num_in_towers = drop_towers(read_tensors(folder / file, check_values), file)
    task = find_task(folder, config)
    score = take_score(tensors, file, base.spec) if task == "classify" else None
    nested = nest_in_model(tensors, file) if task == "embed" else tensors
    scaling = Scaling(config, added_prefix="" if nested.keys() == tensors.keys() else "model.")
    modules = group_by_module(nested, file) if nested or score is None else []
    unused = [module for module in modules if any(map(base.spec.is_unused, module.sites))]
    modules = [module for module in modules if not any(map(base.spec.is_unused, module.sites))]
    has_saved_biases = any("bias" in module.tensors for module in modules)

    by_sites = {module.sites: module for module in modules}
    embedding = by_sites.get((EMBEDDING,), Module(file, "model.embed_tokens", (EMBEDDING,)))
    head = by_sites.get((HEAD,), Module(file, "lm_head", (HEAD,)))
    weights = read_vocabulary(embedding, head, config, scaling, base, task == "generate")
    fused = [module for module in modules if not module.sites]
    weights.deltas.update(read_experts(fused, config, scaling, base.spec))
    done = set(weights.deltas)
    for module in modules:
        if module.sites and module is not embedding and module is not head:
            if not done.isdisjoint(module.sites):
                raise module.refusal("is adapted twice, under two names", "Keep only one of them")
            done.update(module.sites)
            read_layer(module, config, scaling, base, weights)
    for module in modules:
        if module.tensors:
            raise module.refusal(f"has no use for its {', '.join(module.tensors)}", SAME_RUN)

    if weights.norms and base.description:
        trained_on = str((config.model_extra or {}).get("base_model_name_or_path") or "")
        refuse_unfolded_norms(weights, trained_on, base.description, file)
    weights.notes.extend(_note_skipped(file, num_in_towers, unused))
    if config.alora_invocation_tokens:
        _check_activated(weights, config, has_saved_biases)
    invocation = tuple(config.alora_invocation_tokens)
    return dataclasses.replace(weights, invocation_token_ids=invocation, task=task, score=score)


def _note_skipped(file: str, num_in_towers: int, unused: list[Module]) -> Iterator[str]:
    if num_in_towers:
        yield f"{file}: {num_in_towers} tensors of the towers for images or sound are skipped"
    ups = {module.path: module.tensors.get("lora_B") for module in unused}
    if trained := [path for path, b in ups.items() if b is not None and b.any()]:
        yield (
            f"{file}: {len(trained)} modules such as {trained[0]} were trained but never run, "
            "since their layers read an earlier one's keys and values. If training ran them, as "
            "transformers 5.5.0 could, the answers will differ from those of training"
        )


def _check_activated(weights: AdapterWeights, config: AdapterConfig, saved_biases: bool) -> None:
    """Refuse activated LoRA where the engine would differ from PEFT.

    Before the invocation tokens, the engine switches the whole adapter off. PEFT switches off only
    the LoRA of linear layers, and leaves the adapter's other changes on.
    """
    always_on = {
        "saved biases": saved_biases,
        "saved norms": weights.norms,
        "a changed embedding or head": weights.tables or weights.token_rows,
        "a smaller vocabulary": drops_tokens(weights),
        "LoRA on the embedding": EMBEDDING in weights.deltas,
        "target_parameters": config.target_parameters,
        "LoRA on experts or routers": any(
            site.expert is not None or site.name == "router" for site in weights.deltas
        ),
    }
    for feature, is_present in always_on.items():
        if is_present:
            raise refusal(
                CONFIG,
                f"alora_invocation_tokens comes with {feature}, which would act before them",
                "Train activated LoRA on attention and dense MLP layers only",
            )
    if max(config.alora_invocation_tokens) >= weights.vocab_size:
        raise refusal(
            CONFIG,
            "alora_invocation_tokens lie outside the vocabulary",
            "Serve the model that it was trained on",
        )
