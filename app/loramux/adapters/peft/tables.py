"""Turns an adapter's change to the embedding or the head into `AdapterWeights`.

PEFT often saves such a table whole although few of its rows differ from the base's, or none. A
table can take more of the pool than all the rest of the adapter, so where few rows differ, only
they are kept. Tokens that the adapter adds are kept as rows too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from loramux.adapters.peft.factors import dora_gain
from loramux.adapters.peft.keys import Module
from loramux.adapters.peft.remedies import MERGE
from loramux.adapters.weights import AdapterWeights, LowRank, TokenRows
from loramux.models.checkpoint import Checkpoint
from loramux.models.spec import HEAD, ModelSpec

_FEW_ROWS = 1 / 16  # of the vocabulary: up to here, changed rows are kept in place of the table
_BLOCK_ROWS = 4096
# The logit of a token that a shrunk vocabulary lacks. Its probability is exactly 0 in float32,
# and unlike -inf it survives any arithmetic, in float16 too.
_ABSENT_LOGIT = -30_000.0


@dataclass
class SavedTable:
    """What the file holds for one table, sized for the adapter's vocabulary, not the base's."""

    module: Module
    table: Tensor | None = None
    trained: TokenRows | None = None
    delta: LowRank | None = None
    magnitude: Tensor | None = None
    bias: Tensor | None = None


def add_table(change: SavedTable, vocab_size: int, base: Checkpoint, into: AdapterWeights) -> None:
    """Add `change` to `into`, cut or padded to the base's vocabulary, with added tokens as rows."""
    (site,) = change.module.sites
    is_head, base_size = site == HEAD, base.spec.vocab_size
    missing = base_size - vocab_size  # negative for added tokens, which makes `pad` cut

    gain = None
    if change.delta is not None:
        a, b = change.delta.a, change.delta.b
        if missing:
            a, b = (a, pad(b, (0, 0, 0, missing))) if is_head else (pad(a, (0, missing)), b)
        into.deltas[site] = LowRank(a, b, change.delta.scale)
        if change.magnitude is not None:
            table = base.read(site)[:vocab_size] if change.table is None else change.table
            weight = table if is_head else table.T
            gain = dora_gain(change.module, change.magnitude, weight, change.delta)
            into.gains[site] = pad(gain, (0, missing), value=1.0) if is_head else gain

    if change.bias is not None and missing < 0:
        raise change.module.refusal("has lora_bias on added tokens", MERGE)
    if is_head and (change.bias is not None or missing > 0):
        bias = torch.zeros(vocab_size) if change.bias is None else change.bias
        into.biases[site] = pad(bias, (0, missing), value=_ABSENT_LOGIT)

    token_rows = change.trained
    if change.table is not None:
        original = base.read(site)
        token_ids = _changed_rows(change.table, original)
        if len(token_ids) > (_FEW_ROWS * base_size if change.bias is None else 0):
            kept = change.table[:base_size]
            absent = original[vocab_size:].to(kept)
            into.tables[site] = torch.cat([kept, absent]) if len(absent) else kept
            token_ids = token_ids[:0]
        token_ids = torch.cat([token_ids, torch.arange(base_size, max(base_size, vocab_size))])
        token_rows = _final_rows(change, token_ids, gain, base.spec)
    if token_rows is not None and len(token_rows.token_ids):
        into.token_rows[site] = token_rows


def drops_tokens(weights: AdapterWeights) -> bool:
    """Whether the adapter's vocabulary is smaller than the base's."""
    return HEAD in weights.biases and bool(weights.biases[HEAD][-1] == _ABSENT_LOGIT)


def _changed_rows(table: Tensor, original: Tensor) -> Tensor:
    common = min(len(table), len(original))
    blocks = zip(
        table[:common].split(_BLOCK_ROWS), original[:common].split(_BLOCK_ROWS), strict=True
    )
    return torch.cat([(ours != theirs.cpu()).any(1) for ours, theirs in blocks]).nonzero()[:, 0]


def _final_rows(
    change: SavedTable, token_ids: Tensor, gain: Tensor | None, spec: ModelSpec
) -> TokenRows:
    """The rows of `token_ids` and of the trained tokens, with the delta and the gain merged in."""
    assert change.table is not None
    is_head = change.module.sites == (HEAD,)
    if change.trained is not None:
        token_ids = torch.cat([token_ids, change.trained.token_ids]).unique()
    rows = change.table[token_ids].float()
    if spec.normalizes_lookup and not is_head:
        rows = rms_norm(rows, (spec.hidden_size,), eps=spec.norm_eps)
    if delta := change.delta:
        by_token, by_feature = (delta.b, delta.a) if is_head else (delta.a.T, delta.b.T)
        rows += delta.scale * by_token[token_ids].float() @ by_feature.float()
    if gain is not None:
        rows *= gain[token_ids, None] if is_head else gain
    if change.trained is not None:
        rows[torch.searchsorted(token_ids, change.trained.token_ids)] = change.trained.rows.float()
    return TokenRows(token_ids, rows)
