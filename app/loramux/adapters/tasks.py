"""Adapters that do not generate text: how each wants its input written and its output read."""

from dataclasses import dataclass, field
from typing import Literal

from loramux.errors import RequestError

Task = Literal["generate", "classify", "embed"]
Pooling = Literal["lasttoken", "mean"]

_USES = {
    "generate": "generates text: use generate or chat, at /v1/completions or /v1/chat/completions",
    "classify": "is a classifier (SEQ_CLS): use classify, at /classify",
    "embed": "makes embeddings (FEATURE_EXTRACTION): use embed, at /v1/embeddings",
}


def check_task(asked: Task, own: Task) -> None:
    """The base and the adapters that generate can embed too."""
    if asked != own and (asked, own) != ("embed", "generate"):
        raise RequestError(f"This model cannot {asked}. It {_USES[own]}", "model")


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """A reward model is one with a single label."""

    labels: tuple[str, ...]
    activation: Literal["softmax", "sigmoid", "none"]
    pad_token_id: int | None
    """Like transformers, it reads the last token that is not this one."""


@dataclass(frozen=True, kw_only=True)
class Embedder:
    """The defaults are for an adapter without sentence-transformers' files, and for the base."""

    pooling: Pooling = "lasttoken"
    prefixes: dict[str, str] = field(default_factory=dict)
    """By name. sentence-transformers calls them prompts."""
    default_prefix: str = ""
    pools_prefix: bool = True
    as_chat: bool = False
    """Whether text becomes a user's message, with the prefix as the system's."""
    lowercases: bool = False
    max_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
