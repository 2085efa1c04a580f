"""Tokens with their logprobs, and how every dialect spells a token."""

from collections.abc import Iterator

from loramux.results import Completion, TokenLogprobs
from loramux.text.tokenizer import Tokenizer

Scored = tuple[int, TokenLogprobs | None]


def scored_tokens(completion: Completion) -> Iterator[Scored]:
    entries = map(TokenLogprobs, completion.logprobs or [], completion.top_logprobs or [])
    return zip(completion.token_ids, entries, strict=True)


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    vocabulary = tokenizer.vocabulary
    return vocabulary.token_bytes(token_id) if vocabulary else b"token_id:%d" % token_id


def token_text(tokenizer: Tokenizer, token_id: int, as_id: bool = False) -> str:
    """Part of a character is spelled out, as OpenAI does, so that no two tokens look alike."""
    if as_id:
        return f"token_id:{token_id}"
    content = token_bytes(tokenizer, token_id)
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
