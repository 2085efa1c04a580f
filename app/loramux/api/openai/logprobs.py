"""Logprobs in the layouts of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from collections.abc import Iterator, Sequence
from typing import Any

from loramux.api.scored_tokens import Scored, scored_tokens, token_bytes, token_text
from loramux.results import Completion, TokenLogprobs
from loramux.text.tokenizer import Tokenizer

LEAST_LOGPROB = -9999.0  # JSON has no infinity


def for_completions(
    tokenizer: Tokenizer, scored: Sequence[Scored], offsets: list[int], as_ids: bool
) -> dict[str, Any]:
    def by_text(token_id: int, entry: TokenLogprobs) -> dict[str, float]:
        """A letter and its byte token look alike: the actual token wins, or else the likelier."""
        top: dict[str, float] = {}
        for each, logprob in _top(token_id, entry):
            if (text := token_text(tokenizer, each, as_ids)) not in top or each == token_id:
                top[text] = logprob
        return top

    return {
        "tokens": [token_text(tokenizer, token_id, as_ids) for token_id, _ in scored],
        "token_logprobs": [entry and max(entry.logprob, LEAST_LOGPROB) for _, entry in scored],
        "top_logprobs": [entry and by_text(token_id, entry) for token_id, entry in scored],
        "text_offset": offsets,
    }


def for_chat(tokenizer: Tokenizer, completion: Completion, as_ids: bool) -> dict[str, Any]:
    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": token_text(tokenizer, token_id, as_ids),
            "logprob": max(logprob, LEAST_LOGPROB),
            "bytes": list(token_bytes(tokenizer, token_id)),
        }

    content = [
        describe(token_id, entry.logprob)
        | {"top_logprobs": [describe(*alternative) for alternative in entry.top.items()]}
        for token_id, entry in scored_tokens(completion)
        if entry
    ]
    return {"content": content, "refusal": None}


def for_prompt(
    tokenizer: Tokenizer, prompt: Sequence[int], entries: Sequence[TokenLogprobs | None]
) -> list[dict[str, Any] | None]:
    """A token's rank is given only if it is among the likeliest that were asked for."""
    return [
        None
        if entry is None
        else {
            str(each): {
                "logprob": logprob,
                "rank": rank if each in entry.top else None,
                "decoded_token": token_text(tokenizer, each),
            }
            for rank, (each, logprob) in enumerate(_top(token_id, entry), 1)
        }
        for token_id, entry in zip(prompt, entries, strict=True)
    ]


def _top(token_id: int, entry: TokenLogprobs) -> Iterator[tuple[int, float]]:
    """The likeliest tokens, and the actual one after them if it is not among them."""
    for each, logprob in {**entry.top, token_id: entry.logprob}.items():
        yield each, max(logprob, LEAST_LOGPROB)
