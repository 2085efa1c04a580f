"""The markers that models think between, and where a prompt leaves the model among them."""

from typing import NamedTuple


class Thought(NamedTuple):
    opener: str
    closer: str


THOUGHTS = (
    Thought("<think>", "</think>"),
    Thought("[THINK]", "[/THINK]"),  # Mistral
    Thought("<|channel>thought", "<channel|>"),  # Gemma 4
)
THOUGHT_MARKERS = frozenset(marker for thought in THOUGHTS for marker in thought)


def find_open_thought(prompt: str, continued_text: str) -> Thought | None:
    """The thought that the reply begins inside: the template's, or that of a continued message."""
    for thought in THOUGHTS:
        is_continued = continued_text.rfind(thought.opener) > continued_text.rfind(thought.closer)
        if is_continued or prompt.rstrip().endswith(thought.opener):
            return thought
    return None
