"""Why a weight file has keys that name no module of the base, and what to do about it.

The obvious cause, another base model, is the last one to be blamed: more often the right model was
wrapped in something as it was saved.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from loramux.adapters.peft.remedies import MERGE

PEFT_PREFIX = "base_model.model."
# Where a key's own path begins, whatever the model was wrapped in.
_INSIDE_MODEL = re.compile(r"\b(?:layers\.\d|embed_tokens\.|norm\.|lm_head\.)")


class Explanation(NamedTuple):
    cause: str
    remedy: str


_KNOWN_KEYS = {
    re.escape(2 * PEFT_PREFIX): Explanation(
        "The model was wrapped twice by PEFT, and the config describes only the second wrapping",
        f"If both had the same config, remove the extra {PEFT_PREFIX!r} from each key",
    ),
    r"\b(?:score|classifier|qa_outputs|v_head)\.": Explanation(
        "That is the head of a classifier or of a value model",
        "For a classifier, set task_type to SEQ_CLS. Otherwise save the adapter without that head",
    ),
    r"\.experts\.w[123]\.lora_": Explanation(
        "That is how Tinker stacks the factors of experts",
        "Convert the adapter to PEFT's format, with one pair of factors for each expert",
    ),
    r"\.experts\.(?:gate_up|down)_proj(?:_bias)?$": Explanation(
        "The experts are saved whole", MERGE
    ),
}


def explain_unknown_key(key: str, is_known: Callable[[str], bool]) -> Explanation:
    for pattern, explanation in _KNOWN_KEYS.items():
        if re.search(pattern, key):
            return explanation
    if found := _INSIDE_MODEL.search(key):
        written, rest = key[: found.start()], key[found.start() :]
        expected = PEFT_PREFIX if rest.startswith("lm_head") else f"{PEFT_PREFIX}model."
        if is_known(expected + rest):
            return Explanation(
                "It was saved from another class than the causal language model, such as the bare "
                "decoder or a trainer's wrapper",
                f"If it was trained on this base, replace {written!r} with {expected!r} at the "
                "start of the keys",
            )
    return Explanation(
        "It is for another architecture, or was not saved by PEFT",
        "Serve the model that it was trained on, or rename the keys as PEFT writes them",
    )
