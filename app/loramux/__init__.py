"""One base LLM and any number of LoRA adapters, with different adapters in the same batch."""

from typing import TYPE_CHECKING

from loramux.errors import AdapterError, LoramuxError, ModelError, RequestError, SettingsError
from loramux.results import Classification, Completion, TextEmbedding, TokenLogprobs
from loramux.sampling import SamplingParams

if TYPE_CHECKING:
    from loramux.batch.local import BatchLLM
    from loramux.llm import LLM

__all__ = [
    "LLM",
    "AdapterError",
    "BatchLLM",
    "Classification",
    "Completion",
    "LoramuxError",
    "ModelError",
    "RequestError",
    "SamplingParams",
    "SettingsError",
    "TextEmbedding",
    "TokenLogprobs",
]


def __getattr__(name: str) -> object:
    # These bring in torch, which takes seconds that the command line's clients should not pay.
    if name == "LLM":
        from loramux.llm import LLM

        return LLM
    if name == "BatchLLM":
        from loramux.batch.local import BatchLLM

        return BatchLLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
