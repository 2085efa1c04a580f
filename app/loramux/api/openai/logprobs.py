"""Logprobs in the layouts of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from collections.abc import Iterator, Sequence
from typing import Any

from loramux.results import Completion, TokenLogprobs
from loramux.text.tokenizer import Tokenizer

LEAST_LOGPROB = -9999.0  # JSON has no infinity

Scored = tuple[int, TokenLogprobs | None]


def scored_tokens(completion: Completion) -> Iterator[Scored]:
    entries = map(TokenLogprobs, completion.logprobs or [], completion.top_logprobs or [])
    return zip(completion.token_ids, entries, strict=True)


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    vocabulary = tokenizer.vocabulary
    return vocabulary.token_bytes(token_id) if vocabulary else b"token_id:%d" % token_id


def token_text(tokenizer: Tokenizer, token_id: int) -> str:
    """Part of a character is spelled out, as OpenAI does, so that no two tokens look alike."""
    content = token_bytes(tokenizer, token_id)
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


def for_completions(
    tokenizer: Tokenizer, scored: Sequence[Scored], offset: int
) -> tuple[dict[str, Any], int]:
    """Also returns the offset, in characters, of the token that comes next."""
    layout: dict[str, list[Any]] = {
        "tokens": [],
        "token_logprobs": [],
        "top_logprobs": [],
        "text_offset": [],
    }
    for token_id, entry in scored:
        layout["tokens"].append(token_text(tokenizer, token_id))
        layout["text_offset"].append(offset)
        # A character is counted at its first byte, which UTF-8 tells from the others.
        offset += sum(byte >> 6 != 0b10 for byte in token_bytes(tokenizer, token_id))
        layout["token_logprobs"].append(entry and max(entry.logprob, LEAST_LOGPROB))
        layout["top_logprobs"].append(
            entry and {token_text(tokenizer, each): value for each, value in _top(token_id, entry)}
        )
    return layout, offset


def for_chat(tokenizer: Tokenizer, completion: Completion) -> dict[str, Any]:
    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": token_text(tokenizer, token_id),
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
