"""Classifying, embedding and scoring. Each input runs as a sequence that generates nothing.

So it has a generation's queue, quotas, failover and usage.
"""

from __future__ import annotations

import asyncio
import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from loramux.adapters.peft.summary import AdapterSummary
from loramux.adapters.registry.mender import mending
from loramux.adapters.tasks import Pooling
from loramux.errors import RequestError
from loramux.gateway import limits
from loramux.gateway.job import Job, Model
from loramux.results import Classification, TextEmbedding
from loramux.text.pooling import Input, Pair, PooledJob, Result, classifying, embedding, is_pair
from loramux.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from loramux.gateway.gateway import Gateway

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
            return [prepare(each, summary, tokenizer, most) for each in inputs]

        for each in inputs:
            if isinstance(each, str) or is_pair(each):
                model.check_text_length(sum(map(len, each)) if is_pair(each) else len(each))
        pooled = await self._gateway.render(model, prepare_all)
        prompts, readouts = [each.token_ids for each in pooled], [each.readout for each in pooled]
        job = dataclasses.replace(job, prompts=prompts, readouts=readouts)
        async with self._gateway.generate(model, job) as generation:
            await generation.results()
        return list(map(PooledJob.result, pooled, generation.transcripts))
