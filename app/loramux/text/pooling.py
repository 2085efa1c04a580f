"""Requests that classify or embed: from an input to tokens, and from a vector to the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, get_args

from loramux.adapters.peft.summary import AdapterSummary
from loramux.adapters.ref import AdapterRef
from loramux.adapters.tasks import Classifier, Embedder, Pooling, check_task
from loramux.engine.messages import NO_TOKENS, Output, Readout, Request
from loramux.errors import RequestError, UnavailableError
from loramux.results import Classification, FinishReason, TextEmbedding
from loramux.text.tokenizer import Tokenizer

Result = TypeVar("Result", Classification, TextEmbedding)


@dataclass
class PooledJob(Generic[Result]):
    """One prompt. Like a `Transcript`, it takes the engine's output and gives the result."""

    token_ids: list[int]
    readout: Readout
    adapter: AdapterRef | None
    make_result: Callable[..., Result]
    output: Output | None = None

    def request(self, request_id: str) -> Request:
        return Request(
            id=request_id,
            prompt_token_ids=self.token_ids,
            params=NO_TOKENS,
            adapter=self.adapter,
            readout=self.readout,
        )

    def add(self, output: Output) -> None:
        if output.error:
            raise output.error
        self.output = output

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.output.finish_reason if self.output else None

    def result(self) -> Result:
        assert self.output is not None
        if self.output.finish_reason == "abort":
            raise UnavailableError("A pause aborted this request before it had a result")
        return self.make_result(
            vector=self.output.vector,
            adapter_version=self.adapter.version if self.adapter else None,
            num_prompt_tokens=len(self.token_ids),
            num_cached_tokens=self.output.num_cached_tokens,
        )


def classifying(
    prompt: str | list[int],
    adapter: AdapterRef | None,
    summary: AdapterSummary | None,
    tokenizer: Tokenizer,
) -> PooledJob[Classification]:
    check_task("classify", summary.task if summary else "generate")
    assert summary and summary.classifier
    token_ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    end = len(token_ids)
    while end > 1 and token_ids[end - 1] == summary.classifier.pad_token_id:
        end -= 1
    return PooledJob(
        token_ids[:end], Readout("score"), adapter, partial(_judge, summary.classifier)
    )


def embedding(
    prompt: str | list[int],
    adapter: AdapterRef | None,
    summary: AdapterSummary | None,
    tokenizer: Tokenizer,
    pooling: Pooling | None = None,
    prompt_name: str | None = None,
) -> PooledJob[TextEmbedding]:
    """Text is written as sentence-transformers would write it. Token ids are taken as they are."""
    check_task("embed", summary.task if summary else "generate")
    embedder = (summary.embedder if summary else None) or Embedder()
    if pooling not in (None, *get_args(Pooling)):
        raise RequestError(f"pooling is {pooling!r:.80}, not 'mean' or 'lasttoken'", "pooling")
    if isinstance(prompt, str):
        prefix = _choose_prefix(embedder, prompt_name)
        token_ids, num_unpooled = _encode(prefix, prompt, tokenizer, embedder)
    elif prompt_name is None:
        token_ids, num_unpooled = prompt, 0
    else:
        raise RequestError("prompt_name needs text, not token ids", "prompt_name")
    readout = Readout(pooling or embedder.pooling, num_unpooled)
    return PooledJob(token_ids, readout, adapter, TextEmbedding)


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
    prefix: str, text: str, tokenizer: Tokenizer, embedder: Embedder
) -> tuple[list[int], int]:
    """The tokens, and how many of the first a mean leaves out."""
    if embedder.lowercases:
        prefix, text = prefix.lower(), text.lower()
    if embedder.as_chat:
        return _encode_as_chat(prefix, text, tokenizer, embedder), 0
    token_ids = tokenizer.encode_within(
        prefix + text, embedder.max_tokens, embedder.truncation_side
    )
    num_unpooled = 0 if embedder.pools_prefix or not prefix else _count_prefix(prefix, tokenizer)
    if num_unpooled >= len(token_ids) > 0:
        raise RequestError("The text has no tokens besides those of its prefix", "prompt")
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
