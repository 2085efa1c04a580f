"""Prompts as Python's callers give them, to `LLM` or to a Ray handle: one or several."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from loramux.errors import RequestError


def is_batch(prompts: Any) -> bool:
    """Whether this is a list or an array of prompts, as against one text or its token ids."""
    if isinstance(prompts, str | bytes) or not _has_items(prompts):
        return False
    return len(prompts) == 0 or _has_items(prompts[0])


def as_token_ids(prompt: Any) -> list[int]:
    try:
        if not isinstance(prompt, bytes | bytearray | Mapping | set):  # these yield integers too
            return list(map(operator.index, prompt))
    except TypeError:
        pass
    raise RequestError("A prompt is text or a list of token ids", "prompt")


def _has_items(value: Any) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
