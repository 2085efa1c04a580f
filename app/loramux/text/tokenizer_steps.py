"""What an adapter's tokenizer.json may ask of the process that every request shares.

The file is a small program. Its regexes run in Rust, where nothing can interrupt them, and forty
steps that each double the text would fill any memory. Trainers only add tokens or save the base's
steps in another form, so whatever goes beyond that is refused before any of it runs.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

MAX_STEPS = 8
MAX_STEP_CHARACTERS = 2048
MAX_TOKEN_CHARACTERS = 1024

STAGES = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
"""Each stage, and the key under which it lists its steps if it has several."""

Saved = Mapping[str, Any]
"""The content of a tokenizer.json."""


def check_steps(saved: Saved, trusted: Sequence[Saved]) -> None:
    """Raise `ValueError` unless each stage is one of the base's, or is plain and short."""
    for stage, key in STAGES.items():
        known = [each.get(stage) for each in trusted]
        if saved.get(stage) in known:
            continue
        patterns = [step.get("pattern") for each in known for step in _flatten(each, key)]
        steps = list(_flatten(saved.get(stage), key))
        kinds = [step["type"] for step in steps if step["type"] != "Split"]
        if len(steps) > MAX_STEPS or len(set(kinds)) < len(kinds):
            raise ValueError(f"its {stage} repeats a step, or has more than {MAX_STEPS}")
        for step in steps:
            if "Regex" in step.get("pattern", ()) and step["pattern"] not in patterns:
                raise ValueError(f"its {stage} has a regex that the base model's lacks")
            inserted = step.get("content") or step.get("prepend") or ""
            if len(inserted) > 1 or len(json.dumps(step)) > MAX_STEP_CHARACTERS:
                raise ValueError(f"its {stage} has a {step['type']} step that can add much text")


def check_tokens(tokens: Iterable[str]) -> None:
    if max(map(len, tokens)) > MAX_TOKEN_CHARACTERS:
        raise ValueError(f"a token is longer than {MAX_TOKEN_CHARACTERS} characters")


def check_sentencepiece(path: Path) -> None:
    """The same for a tokenizer.model, before transformers derives its merges and steps."""
    from transformers.convert_slow_tokenizer import SentencePieceExtractor  # slow to import

    model = SentencePieceExtractor(str(path)).proto
    check_tokens(piece.piece for piece in model.pieces)
    if model.normalizer_spec.precompiled_charsmap:
        raise ValueError("it has a table of replacements, which can add much text")


def _flatten(step: Saved | None, key: str) -> Iterator[Saved]:
    if step and key in step:
        if step.get("type", "Sequence") != "Sequence":
            raise ValueError(f"a {step['type']} step has steps inside it")
        for inner in step[key]:
            yield from _flatten(inner, key)
    elif step:
        yield step
