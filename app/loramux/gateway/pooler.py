"""Classifying, embedding and scoring. Each input runs as a sequence that generates nothing.

So it has a generation's queue, quotas, failover and usage.
"""

import asyncio
import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from loramux.adapters.peft.summary import AdapterSummary
from loramux.adapters.registry.mender import mending
from loramux.adapters.tasks import Pooling
from loramux.errors import RequestError
from loramux.gateway import limits
from loramux.gateway.gateway import Gateway
from loramux.gateway.job import Job, Model, as_token_ids
from loramux.results import Classification, TextEmbedding
from loramux.text.pooling import PooledJob, Result, classifying, embedding
from loramux.text.tokenizer import Tokenizer

Input = str | Sequence[int]
Pair = tuple[str, str]

_MOST_SUMMARIES = 4096


class Pooler:
    """`job` gives each method the options that any request has. Its prompts are filled in here."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._find_summary = lru_cache(_MOST_SUMMARIES)(
            lambda version: gateway.store.get(version).summary
        )

    async def classify(
        self, model: Model, inputs: Sequence[Input | Pair], job: Job
    ) -> list[Classification]:
        return await self._run(model, inputs, job, classifying)

    async def embed(
        self,
        model: Model,
        inputs: Sequence[Input],
        job: Job,
        pooling: Pooling | None = None,
        prompt_name: str | None = None,
    ) -> list[TextEmbedding]:
        prepare = partial(embedding, pooling=pooling, prompt_name=prompt_name)
        return await self._run(model, inputs, job, prepare)

    async def score(
        self, model: Model, pairs: Sequence[Pair], job: Job, use_activation: bool
    ) -> list[float]:
        """A one-label classifier's output on each pair, or the cosine of its two embeddings."""
        summary = await self._describe(model)
        if summary and summary.classifier:
            if (count := len(summary.classifier.labels)) != 1:
                message = f"A score needs one label, and this model has {count}: use /classify"
                raise RequestError(message, "model")
            verdicts = await self.classify(model, pairs, job)
            return [(each.probs if use_activation else each.logits)[0] for each in verdicts]
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        found = dict(zip(texts, await self.embed(model, texts, job), strict=True))

        def cosines() -> list[float]:
            return [
                math.fsum(map(operator.mul, found[a].vector, found[b].vector)) for a, b in pairs
            ]

        return await asyncio.to_thread(cosines)

    async def _describe(self, model: Model) -> AdapterSummary | None:
        if model.version is None:
            return None
        find = partial(asyncio.to_thread, self._find_summary, model.version)
        summary: AdapterSummary = await mending(self._gateway.router.mend, find)
        return summary

    async def _run(
        self,
        model: Model,
        inputs: Sequence[Input | Pair],
        job: Job,
        prepare: Callable[..., PooledJob[Result]],
    ) -> list[Result]:
        if not 0 < len(inputs) <= limits.MAX_SEQUENCES:
            message = f"Give 1 to {limits.MAX_SEQUENCES} inputs, not {len(inputs)}"
            raise RequestError(message, "input")
        summary = await self._describe(model)
        most = model.max_model_len if job.max_prompt_tokens == -1 else job.max_prompt_tokens

        def prepare_all(tokenizer: Tokenizer) -> list[PooledJob[Result]]:
            prompts = (_check_input(each, model, tokenizer) for each in inputs)
            return [prepare(each, model.lease.adapter, summary, tokenizer) for each in prompts]

        pooled = await self._gateway.render(model, prepare_all)
        for each in pooled:
            each.token_ids = each.token_ids[:most]
            if each.readout.first_position >= len(each.token_ids) > 0:
                message = "Truncation leaves only the prefix, which this model does not pool"
                raise RequestError(message, "truncate_prompt_tokens")
        prompts, readouts = [each.token_ids for each in pooled], [each.readout for each in pooled]
        job = dataclasses.replace(job, prompts=prompts, readouts=readouts)
        async with self._gateway.generate(model, job) as generation:
            await generation.results()
        for each, transcript in zip(pooled, generation.transcripts, strict=True):
            each.output = transcript.first_output
        return [each.result() for each in pooled]


def _check_input(given: Any, model: Model, tokenizer: Tokenizer) -> str | list[int]:
    """A pair becomes tokens here, joined as the tokenizer joins two texts."""
    is_pair = isinstance(given, tuple) and [type(each) for each in given] == [str, str]
    if not is_pair and not isinstance(given, str):
        return as_token_ids(given)
    model.check_text_length(sum(map(len, given)) if is_pair else len(given))
    return tokenizer.encode(given) if is_pair else str(given)
