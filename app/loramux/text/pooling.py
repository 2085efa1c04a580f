"""Requests that classify or embed: from an input to tokens, and from a vector to the result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeGuard, TypeVar, get_args

from loramux.adapters.peft.summary import AdapterSummary
from loramux.adapters.tasks import Classifier, Embedder, Pooling, check_task
from loramux.engine.messages import Readout
from loramux.errors import RequestError, UnavailableError
from loramux.results import Classification, TextEmbedding
from loramux.text.prompts import as_token_ids
from loramux.text.tokenizer import Tokenizer
from loramux.text.transcript import Transcript

Input = str | Sequence[int]
Pair = tuple[str, str]
"""A query and a document, joined as the tokenizer joins two texts."""
Result = TypeVar("Result", Classification, TextEmbedding)


@dataclass(frozen=True)
class PooledJob(Generic[Result]):
    """One prompt, to be run as a sequence that generates nothing."""

    token_ids: list[int]
    readout: Readout
    make_result: Callable[..., Result]

    def result(self, transcript: Transcript) -> Result:
        ended = transcript.result()
        if ended.finish_reason == "abort":
            raise UnavailableError("A pause aborted this request before it had a result")
        return self.make_result(
            vector=transcript.first_output.vector,
            adapter_version=ended.adapter_version,
            num_prompt_tokens=ended.num_prompt_tokens,
            num_cached_tokens=ended.num_cached_tokens,
        )


def classifying(
    prompt: Input | Pair,
    summary: AdapterSummary | None,
    tokenizer: Tokenizer,
    max_tokens: int | None = None,
) -> PooledJob[Classification]:
    check_task("classify", summary.task if summary else "generate")
    assert summary and summary.classifier
    if isinstance(prompt, str) or is_pair(prompt):
        token_ids = tokenizer.encode_within(prompt, max_tokens)
    else:
        token_ids = as_token_ids(prompt)[:max_tokens]
    while len(token_ids) > 1 and token_ids[-1] == summary.classifier.pad_token_id:
        token_ids.pop()
    return PooledJob(token_ids, Readout("score"), partial(_judge, summary.classifier))


def embedding(
    prompt: Input,
    summary: AdapterSummary | None,
    tokenizer: Tokenizer,
    max_tokens: int | None = None,
    *,
    pooling: Pooling | None,
    prompt_name: str | None,
) -> PooledJob[TextEmbedding]:
    """Text is written as sentence-transformers would write it. Token ids are taken as they are."""
    check_task("embed", summary.task if summary else "generate")
    embedder = (summary.embedder if summary else None) or Embedder()
    if pooling not in (None, *get_args(Pooling)):
        raise RequestError(f"pooling is {pooling!r:.80}, not 'mean' or 'lasttoken'", "pooling")
    if isinstance(prompt, str):
        prefix = _choose_prefix(embedder, prompt_name)
        token_ids, num_unpooled = _encode(prefix, prompt, tokenizer, embedder, max_tokens)
    elif prompt_name is None:
        token_ids, num_unpooled = as_token_ids(prompt)[:max_tokens], 0
    else:
        raise RequestError("prompt_name needs text, not token ids", "prompt_name")
    return PooledJob(token_ids, Readout(pooling or embedder.pooling, num_unpooled), TextEmbedding)


def is_pair(prompt: object) -> TypeGuard[Pair]:
    return isinstance(prompt, tuple) and [type(each) for each in prompt] == [str, str]


def _judge(classifier: Classifier, vector: list[float], **fields: Any) -> Classification:
    best, probs = max(vector), list(vector)
    if classifier.activation == "softmax":
        weights = [math.exp(logit - best) for logit in vector]
        total = math.fsum(weights)
        probs = [weight / total for weight in weights]
    elif classifier.activation == "sigmoid":
        probs = [math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit))) for logit in vector]
    label = classifier.labels[vector.index(best)]
    return Classification(logits=vector, probs=probs, label=label, **fields)


def _choose_prefix(embedder: Embedder, prompt_name: str | None) -> str:
    if prompt_name is None:
        return embedder.default_prefix
    if prompt_name not in embedder.prefixes:
        known = ", ".join(map(repr, embedder.prefixes)) or "none"
        message = f"There is no prompt named {prompt_name!r:.80}. This model has: {known}"
        raise RequestError(message, "prompt_name")
    return embedder.prefixes[prompt_name]


def _encode(
    prefix: str, text: str, tokenizer: Tokenizer, embedder: Embedder, max_tokens: int | None
) -> tuple[list[int], int]:
    """The tokens, and how many of the first a mean leaves out."""
    if embedder.lowercases:
        prefix, text = prefix.lower(), text.lower()
    if embedder.as_chat:
        return _encode_as_chat(prefix, text, tokenizer, embedder)[:max_tokens], 0
    most = min(filter(None, (embedder.max_tokens, max_tokens)), default=None)
    token_ids = tokenizer.encode_within(prefix + text, most, embedder.truncation_side)
    num_unpooled = 0 if embedder.pools_prefix or not prefix else _count_prefix(prefix, tokenizer)
    if num_unpooled >= len(token_ids) > 0:
        raise RequestError("No token is left to pool, besides those of the prefix", "prompt")
    return token_ids, num_unpooled


def _encode_as_chat(prefix: str, text: str, tokenizer: Tokenizer, embedder: Embedder) -> list[int]:
    messages = [{"role": "system", "content": prefix}] if prefix else []
    messages.append({"role": "user", "content": text})
    token_ids = tokenizer.encode_chat(messages, add_generation_prompt=False)
    if embedder.max_tokens is not None and len(token_ids) > embedder.max_tokens:
        raise RequestError(
            f"The text has {len(token_ids)} tokens in its chat template, over this adapter's "
            f"maximum of {embedder.max_tokens}",
            "prompt",
        )
    return token_ids


def _count_prefix(prefix: str, tokenizer: Tokenizer) -> int:
    """Its tokens, less a special one that would end it if it stood alone."""
    token_ids = tokenizer.encode(prefix)
    added = tokenizer.require_vocabulary().backend.get_added_tokens_decoder()
    return len(token_ids) - any(last in added and added[last].special for last in token_ids[-1:])
