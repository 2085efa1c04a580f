"""Reads Medusa heads, as their authors, TGI and LoRAX save them.

Head k has blocks `k.j.linear.weight` and `k.j.linear.bias`. In version 1, one more tensor follows
them, `k.N.weight`, which maps to the vocabulary.
"""

import re
from pathlib import Path

from torch import Tensor

from loramux.adapters.files import MODEL_CONFIG, read_json_object, refusal
from loramux.adapters.peft.weight_file import read_tensors
from loramux.adapters.weights import MedusaHeads
from loramux.models.layout import MAX_MEDUSA_BLOCKS, MAX_MEDUSA_HEADS
from loramux.models.spec import ModelSpec

_KEY = re.compile(r"(\d{1,4})\.(\d{1,4})\.(linear\.weight|linear\.bias|weight)")
_OTHER_BASE = "Serve the model that the heads were trained on"
_SAVE_AGAIN = "Save the heads and their config again"


def read_medusa(path: Path, spec: ModelSpec, check_values: bool) -> MedusaHeads:
    file, saved = path.name, read_tensors(path, check_values)
    tensors = {key.removeprefix("medusa_head."): tensor for key, tensor in saved.items()}
    places = []
    for key in tensors:
        if not (match := _KEY.fullmatch(key)):
            raise refusal(file, f"{key[:200]} is no part of a Medusa head", "Save the heads alone")
        places.append((int(match[1]), int(match[2]), match[3]))
    if len(tensors) < len(saved):
        raise refusal(file, "it holds a head twice, under two names", "Keep only one of them")
    # Counted here, since the authors' own configs understate the number of heads.
    num_heads = 1 + max(head for head, _, _ in places)
    num_blocks = 1 + max((block for _, block, part in places if part != "weight"), default=0)
    has_vocabulary = any(part == "weight" for _, _, part in places)
    if num_heads > MAX_MEDUSA_HEADS:
        cause = f"it has {num_heads} heads, over the limit of {MAX_MEDUSA_HEADS}"
        raise refusal(file, cause, "Save only the first ones")
    if num_blocks > MAX_MEDUSA_BLOCKS:
        cause = f"its heads are {num_blocks} blocks deep, over the limit of {MAX_MEDUSA_BLOCKS}"
        raise refusal(file, cause, "Train shallower heads")
    _check_config(path.with_name(MODEL_CONFIG), num_blocks, has_vocabulary)

    def take(part: str, *sizes: tuple[str, int]) -> list[Tensor]:
        taken = []
        for key in (f"{head}.{part}" for head in range(num_heads)):
            if key not in tensors:
                raise refusal(file, f"{key} is missing, though heads must be alike", _SAVE_AGAIN)
            taken.append(tensors.pop(key))
            if taken[-1].shape != tuple(size for _, size in sizes):
                wanted = " by ".join(f"{name} of {size}" for name, size in sizes)
                cause = f"{key} is {list(taken[-1].shape)}, not this model's {wanted}"
                raise refusal(file, cause, _OTHER_BASE)
        return taken

    width, vocabulary = ("width", spec.hidden_size), ("vocabulary", spec.vocab_size)
    heads = MedusaHeads(
        [take(f"{block}.linear.weight", width, width) for block in range(num_blocks)],
        [take(f"{block}.linear.bias", width) for block in range(num_blocks)],
        take(f"{num_blocks}.weight", vocabulary, width) if has_vocabulary else [],
    )
    if tensors:
        raise refusal(file, f"{min(tensors)} fits no head of {num_blocks} blocks", _SAVE_AGAIN)
    return heads


def _check_config(path: Path, num_blocks: int, has_vocabulary: bool) -> None:
    """The tensors say all that is needed, so a config only has to agree with them."""
    config = read_json_object(path) if path.exists() else {}
    stated = config.get("medusa_num_layers", num_blocks)
    if stated != num_blocks:
        cause = f"medusa_num_layers is {stated!r:.40}, but the heads' depth is {num_blocks}"
        raise refusal(path.name, cause, _SAVE_AGAIN)
    version = "1" if has_vocabulary else "2"
    if str(config.get("version") or version) != version:
        cause = f"version is {config['version']!r:.40}, but the tensors are of version {version}"
        raise refusal(path.name, cause, _SAVE_AGAIN)
