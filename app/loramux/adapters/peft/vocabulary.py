"""Reads what an adapter does to the two vocabulary tables: the embedding and the head.

It may put LoRA on them, save them whole, train single tokens' rows, or resize them. Where the base
ties the two, some of these reach both tables in PEFT and some only one. This works out which, so
that the rest of the server can treat the tables as separate. `inward` is the embedding's side, and
`outward` the head's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from loramux.adapters.files import CONFIG
from loramux.adapters.limits import MAX_ADDED_TOKENS
from loramux.adapters.peft.config import AdapterConfig
from loramux.adapters.peft.factors import take_delta, take_vector
from loramux.adapters.peft.keys import Module
from loramux.adapters.peft.remedies import MERGE, ONE_ADAPTER, SAME_RUN
from loramux.adapters.peft.scaling import Scaling
from loramux.adapters.peft.tables import SavedTable, add_table
from loramux.adapters.weights import AdapterWeights, LowRank, TokenRows
from loramux.models.checkpoint import Checkpoint
from loramux.models.spec import EMBEDDING, HEAD, ModelSpec

# Resizing to a tokenizer's length drops a table's padding rows. A table that lacks more rows than
# this belongs to another model.
_MAX_PADDING_TOKENS = 1024
_SAVE_BOTH = "Save both tables: list each one that has no LoRA under modules_to_save"


@dataclass
class _Saved:
    """The two ways to save a table whole. On a tied base, only `shared` reaches the other table."""

    own: Tensor | None
    """The trained copy of `modules_to_save`, which no other module sees."""
    shared: Tensor | None
    """What overwrites the base's tensor."""

    @property
    def in_force(self) -> Tensor | None:
        return self.shared if self.own is None else self.own


def read_vocabulary(
    embedding: Module,
    head: Module,
    config: AdapterConfig,
    scaling: Scaling,
    base: Checkpoint,
    runs_head: bool,
) -> AdapterWeights:
    """What the adapter does to the two ends of the model, with tying resolved."""
    spec = base.spec
    modules = (embedding, head)
    vocab_size = _find_vocab_size(modules, config, spec)
    saved = [_take_tables(module, config, (vocab_size, spec.hidden_size)) for module in modules]
    if spec.tied_head and not _trained_ids(head, config):
        _drop_repeated_rows(embedding, head)
    inward, outward = (
        _take_change(module, config, scaling, vocab_size, spec) for module in modules
    )
    if spec.tied_head:
        _share_training(inward, outward, saved[1], config)
        _share_tables(head, saved[0], saved[1], config)

    weights = AdapterWeights(vocab_size=max(vocab_size, spec.vocab_size))
    for change, tables in zip((inward, outward), saved, strict=True):
        if change is outward and not runs_head:
            break
        change.table = tables.in_force
        trained = [] if change.trained is None else change.trained.token_ids.tolist()
        added = range(spec.vocab_size, vocab_size)
        if change.table is None and not set(added).issubset(trained):
            cause = f"has no rows for the {len(added)} tokens that the adapter adds"
            raise change.module.refusal(cause, _SAVE_BOTH)
        if trained and change.delta is not None:
            raise change.module.refusal("has both LoRA and trainable tokens", MERGE)
        if trained and spec.normalizes_lookup and change is inward:
            cause = "has trainable tokens, with which PEFT leaves out this embedding's norm"
            raise change.module.refusal(cause, "List it under modules_to_save, and train again")
        add_table(change, vocab_size, base, weights)
    return weights


def _find_vocab_size(modules: tuple[Module, ...], config: AdapterConfig, spec: ModelSpec) -> int:
    """A resized vocabulary shows only in the tables' shapes, or in the ids of trained tokens."""
    heights = [
        len(tensor)
        for module in modules
        for role, tensor in module.tensors.items()
        if role.endswith("weight") and tensor.ndim == 2
    ]
    ends = [token_id + 1 for module in modules for token_id in _trained_ids(module, config)]
    vocab_size = heights[0] if heights else max([spec.vocab_size, *ends])
    if vocab_size > spec.vocab_size + MAX_ADDED_TOKENS:
        raise modules[0].refusal(f"adds more than the limit of {MAX_ADDED_TOKENS:,} tokens", MERGE)
    if vocab_size > spec.vocab_size and spec.layer_input_width:
        raise modules[0].refusal("adds tokens, for which the layers have no embeddings", MERGE)
    if vocab_size < spec.vocab_size - _MAX_PADDING_TOKENS:
        cause = f"has a vocabulary of {vocab_size:,} tokens, not {spec.vocab_size:,}"
        raise modules[0].wrong_base(cause)
    return vocab_size


def _trained_ids(module: Module, config: AdapterConfig) -> list[int]:
    indices = config.trainable_token_indices
    if isinstance(indices, list):
        return indices if module.sites == (EMBEDDING,) else []
    return next((ids for name, ids in indices.items() if module.path.endswith(name)), [])


def _take_tables(module: Module, config: AdapterConfig, shape: tuple[int, int]) -> _Saved:
    own = module.take("modules_to_save.weight", *shape)
    shared = module.take("base_layer.weight", *shape)
    plain = module.take("weight", *shape)
    if plain is None:
        return _Saved(own, shared)
    # A plain key is the trained copy if the config asked for one, and else the base's tensor.
    is_own = own is not None or module.path.endswith(tuple(config.modules_to_save))
    other = own if is_own else shared
    if other is not None and not _equal(other, plain):
        raise module.refusal("has two different weights", ONE_ADAPTER)
    return _Saved(plain, shared) if is_own else _Saved(None, plain)


def _drop_repeated_rows(embedding: Module, head: Module) -> None:
    """When PEFT saves the tables, it writes a tied head's view of the trained tokens too."""
    first, second = (module.tensors.get("trainable_tokens_delta") for module in (embedding, head))
    if first is not None and second is not None and _equal(first, second):
        del head.tensors["trainable_tokens_delta"]


def _take_change(
    module: Module, config: AdapterConfig, scaling: Scaling, vocab_size: int, spec: ModelSpec
) -> SavedTable:
    change = SavedTable(module)
    is_head = module.sites == (HEAD,)
    shape = (vocab_size, spec.hidden_size) if is_head else (spec.hidden_size, vocab_size)
    change.delta = take_delta(module, shape, config, scaling)
    if change.delta is not None:
        change.magnitude = take_vector(
            module, "lora_magnitude_vector", shape[0], "use_dora", config.use_dora
        )
        lora_bias = take_vector(
            module, "lora_B.bias", shape[0], "lora_bias", config.lora_bias and is_head
        )
        change.bias = None if lora_bias is None else change.delta.scale * lora_bias.float()

    token_ids = _trained_ids(module, config)
    rows = module.tensors.pop("trainable_tokens_delta", None)
    if rows is None and (not token_ids or (is_head and spec.tied_head)):
        return change
    if (
        rows is None
        or rows.shape != (len(set(token_ids)), spec.hidden_size)
        or len(rows) != len(token_ids)
        or max(token_ids) >= vocab_size
    ):
        cause = f"lacks one row for each of the trainable_token_indices in {CONFIG}"
        raise module.refusal(cause, SAME_RUN)
    ascending, order = torch.tensor(token_ids).sort()
    change.trained = TokenRows(ascending, rows[order])
    return change


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.float(), second.float())


def _share_tables(head: Module, inward: _Saved, outward: _Saved, config: AdapterConfig) -> None:
    are_one = config.ensure_weight_tying or (inward.own is None and outward.own is None)
    first, second = inward.in_force, outward.in_force
    if are_one and first is not None and second is not None and not _equal(first, second):
        raise head.refusal(
            "differs from the embedding, to which it is tied",
            "If they were trained apart, list both under modules_to_save, without "
            "ensure_weight_tying",
        )
    if are_one:
        inward.own = outward.own = second if first is None else first
    elif inward.shared is None or outward.shared is None:
        inward.shared = outward.shared = outward.shared if inward.shared is None else inward.shared


def _share_training(
    inward: SavedTable, outward: SavedTable, head_tables: _Saved, config: AdapterConfig
) -> None:
    head = outward.module
    if config.ensure_weight_tying and inward.delta is not None and outward.delta is None:
        if config.use_dora or config.lora_bias:
            raise head.refusal("lacks the tensors that ensure_weight_tying implies", SAME_RUN)
        outward.delta = LowRank(inward.delta.b.T, inward.delta.a.T, inward.delta.scale)
    if outward.trained is None:
        # Trained tokens reach a tied head although no key says so.
        if _trained_ids(head, config) not in ([], _trained_ids(inward.module, config)):
            raise head.refusal("lacks the rows of its trainable_token_indices", SAME_RUN)
        if inward.trained is not None and head_tables.own is not None:
            raise head.refusal("is saved whole, and is also tied to trainable tokens", MERGE)
        outward.trained = inward.trained
