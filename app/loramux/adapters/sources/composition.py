"""The exact weighted sum of adapters, written as a plain PEFT adapter that needs none of them.

sum of w_i s_i B_i A_i  =  [w_1 s_1 B_1 ... w_n s_n B_n] @ [A_1; ...; A_n]
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from loramux.adapters.files import TOKENIZER_FILES, refusal
from loramux.adapters.limits import MAX_COMPOSITION_PARTS
from loramux.adapters.peft.reader import read_adapter
from loramux.adapters.peft.summary import list_features
from loramux.adapters.ref import AdapterRef
from loramux.adapters.sources.source import Files
from loramux.adapters.sources.tensors import TensorSource
from loramux.adapters.stored_files import local_folder
from loramux.adapters.weights import MAX_LORA_RANK, LowRank
from loramux.models.checkpoint import Checkpoint
from loramux.models.names import module_path
from loramux.models.spec import EMBEDDING, Site

_DELTAS_ONLY = {"embedding_lora", "head_lora", "experts", "router"}


@dataclass(frozen=True)
class CompositionSource:
    """Its tokenizer, template and stop tokens are those of the first part that brings any."""

    parts: Sequence[tuple[AdapterRef, float]]
    base: Checkpoint

    @property
    def label(self) -> str:
        return " + ".join(f"{weight:g} * {ref.version}" for ref, weight in self.parts)

    def read_files(self) -> Files:
        terms = self._read_terms()
        # Experts are padded to one rank in each layer, to keep the config's patterns short.
        ranks: dict[Site, int] = defaultdict(int)
        for site, deltas in terms.items():
            ranks[_group(site)] = max(ranks[_group(site)], sum(delta.lora_rank for delta in deltas))
        if (highest := max(ranks.values())) > MAX_LORA_RANK:
            cause = f"its ranks add up to {highest}, over the limit of {MAX_LORA_RANK}"
            raise refusal("The composition", cause, "Compose fewer parts")

        tensors: dict[str, Tensor] = {}
        for site, deltas in terms.items():
            a = torch.cat([delta.a for delta in deltas])
            b = torch.cat([delta.b.float() * delta.scale for delta in deltas], dim=1)
            missing = ranks[_group(site)] - len(a)
            key = "lora_embedding_{}" if site == EMBEDDING else "lora_{}.weight"
            stem = f"base_model.model.{module_path(site)}"
            tensors[f"{stem}.{key.format('A')}"] = pad(a, (0, 0, 0, missing))
            tensors[f"{stem}.{key.format('B')}"] = pad(b, (0, missing))
        yield from TensorSource(_config(ranks, highest), tensors).read_files()
        yield from self._read_tokenizer_files()

    def _read_terms(self) -> dict[Site, list[LowRank]]:
        if not 0 < len(self.parts) <= MAX_COMPOSITION_PARTS:
            cause = f"it has {len(self.parts)} parts"
            raise refusal("The composition", cause, f"Give 1 to {MAX_COMPOSITION_PARTS}")
        terms = defaultdict(list)
        for number, (ref, weight) in enumerate(self.parts, start=1):
            part = f"Part {number} of the composition"
            if not math.isfinite(weight):
                raise refusal(part, f"its weight is {weight}", "Give a finite number")
            weights = read_adapter(ref.location, self.base, check_values=False)
            others = sorted(set(list_features(weights, self.base.spec)) - _DELTAS_ONLY)
            if others or not weights.deltas:
                cause = f"it is not a plain low-rank delta ({', '.join(others) or 'it is empty'})"
                raise refusal(part, cause, "Only such deltas add up exactly; leave it out")
            for site, delta in weights.deltas.items():
                terms[site].append(LowRank(delta.a, delta.b, delta.scale * weight))
        return terms

    def _read_tokenizer_files(self) -> Files:
        for ref, _ in self.parts:
            with local_folder(ref.location, TOKENIZER_FILES) as folder:
                paths = {name: folder / name for name in TOKENIZER_FILES}
                files = [
                    (name, [path.read_bytes()]) for name, path in paths.items() if path.exists()
                ]
            if files:
                yield from files
                return


def _group(site: Site) -> Site:
    return site if site.expert is None else site._replace(expert=0)


def _config(ranks: dict[Site, int], highest: int) -> dict[str, object]:
    """Alpha equals the rank everywhere, since the scales are already in B."""
    paths_by_rank = defaultdict(list)
    for site, lora_rank in ranks.items():
        path = re.escape(module_path(site)).replace(r"experts\.0", r"experts\.\d+")
        paths_by_rank[lora_rank].append(path)
    patterns = {
        f"^({'|'.join(sorted(paths))})": lora_rank
        for lora_rank, paths in paths_by_rank.items()
        if lora_rank != highest
    }
    return {
        "task_type": "CAUSAL_LM",
        "target_modules": "|".join(
            sorted(path for paths in paths_by_rank.values() for path in paths)
        ),
        "r": highest,
        "lora_alpha": highest,
        "rank_pattern": patterns,
        "alpha_pattern": patterns,
    }
