"""A chat request, whichever API it came through.

An API dialect builds a `Conversation`. From there on, in `chat/`, nothing depends on the dialect.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from loramux.text.messages import Message
from loramux.text.schemas import Schema

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)
Verbosity = Literal["low", "medium", "high"]


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools are in transformers' layout, with their fields in the order sent."""

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    strict_tools: frozenset[str] = frozenset()
    """Those whose arguments must fit their schema even when the model chooses to call them."""
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: frozenset[str] | None = None
    """Those that may be called, if not all. The prompt shows the others too."""
    parallel_tool_calls: bool = True
    response_schema: Schema | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    add_special_tokens: bool = False
    """The tokenizer's, such as a BOS, on top of those that the template writes."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_format: str | None = None
    """The name of one, in place of what the template shows."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def shown_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else list(self.tools)
