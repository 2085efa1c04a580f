"""Replays requests against any OpenAI-compatible server, and times their streams."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
import orjson

from loramux.errors import LoramuxError

READ_TIMEOUT_S = 600.0


class LoadRequest(NamedTuple):
    model: str
    prompt: list[int]
    max_tokens: int


class Percentiles(NamedTuple):
    p50: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Percentiles":
        ordered = sorted(values) or [0.0]
        return cls(ordered[len(ordered) // 2], ordered[len(ordered) * 99 // 100])


@dataclass(frozen=True)
class LoadResult:
    num_requests: int
    output_tokens: int
    seconds: float
    output_tokens_per_s: float
    first_token_s: Percentiles
    token_gap_s: Percentiles
    """Over requests, of each one's mean gap between tokens."""
    chunk_gap_s: Percentiles
    """Over all gaps between a stream's chunks. Under load a chunk may hold several tokens."""


@dataclass
class _Timing:
    sent_at: float
    chunks_at: list[float] = field(default_factory=list)
    num_tokens: int = 0


async def run_load(
    url: str,
    requests: Sequence[tuple[str, list[int], int]],
    *,
    requests_per_s: float | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    api_key: str | None = None,
    seed: int = 0,
    arrivals_s: Sequence[float] | None = None,
    sampling: Mapping[str, float] | None = None,
    as_chat: Callable[[list[int]], dict[str, Any]] | None = None,
) -> LoadResult:
    """Send (model, prompt, max_tokens) requests, all at once, at a Poisson rate or at `arrivals_s`.

    With `as_chat` they go to Chat Completions, with the fields that it makes of each prompt.
    Raises `LoramuxError` if any request fails or gets other than `max_tokens` tokens, so that a
    fast wrong run is never reported.
    """
    route = "chat/completions" if as_chat else "completions"
    endpoint = f"{url.rstrip('/').removesuffix('/v1')}/v1/{route}"
    options = {"temperature": temperature, "top_p": top_p, "ignore_eos": True, "stream": True}
    options |= sampling or {}
    bodies = [
        orjson.dumps(
            {"model": model, "max_tokens": max_tokens, "stream_options": {"include_usage": True}}
            | (as_chat(prompt) if as_chat else {"prompt": prompt})
            | options
        )
        for model, prompt, max_tokens in requests
    ]
    rng = random.Random(seed)
    gaps = (rng.expovariate(requests_per_s) if requests_per_s else 0.0 for _ in requests)
    headers = {"content-type": "application/json"}
    if api_key:
        headers["authorization"] = f"Bearer {api_key}"

    async with aiohttp.ClientSession(
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=READ_TIMEOUT_S),
    ) as session:
        started_at = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                streams = [
                    group.create_task(_stream(session, endpoint, body, request[2], delay_s))
                    for request, body, delay_s in zip(
                        requests, bodies, arrivals_s or itertools.accumulate(gaps), strict=True
                    )
                ]
        except* (aiohttp.ClientError, LoramuxError) as errors:
            raise LoramuxError(f"A request to {endpoint} failed: {errors.exceptions[0]}") from None
        seconds = time.perf_counter() - started_at
    return _summarize([stream.result() for stream in streams], seconds)


async def _stream(
    session: aiohttp.ClientSession, endpoint: str, body: bytes, max_tokens: int, delay_s: float
) -> _Timing:
    await asyncio.sleep(delay_s)
    timing = _Timing(time.perf_counter())
    async with session.post(endpoint, data=body) as response:
        if response.status != 200:
            raise LoramuxError(f"{response.status} {await response.text()}")
        rest = b""
        async for data in response.content.iter_any():
            *lines, rest = (rest + data).split(b"\n")
            has_tokens = False
            for line in lines:
                if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                    chunk = orjson.loads(line[5:])
                    if "error" in chunk:
                        raise LoramuxError(str(chunk["error"]))
                    if usage := chunk.get("usage"):
                        timing.num_tokens = usage["completion_tokens"]
                    has_tokens = has_tokens or bool(chunk["choices"])
            if has_tokens:
                timing.chunks_at.append(time.perf_counter())
    if timing.num_tokens != max_tokens:
        raise LoramuxError(f"it got {timing.num_tokens} tokens and asked for {max_tokens}")
    return timing


def _summarize(timings: list[_Timing], seconds: float) -> LoadResult:
    output_tokens = sum(timing.num_tokens for timing in timings)
    token_gaps = [
        (each.chunks_at[-1] - each.chunks_at[0]) / (each.num_tokens - 1)
        for each in timings
        if each.num_tokens > 1
    ]
    chunk_gaps = [b - a for each in timings for a, b in itertools.pairwise(each.chunks_at)]
    return LoadResult(
        num_requests=len(timings),
        output_tokens=output_tokens,
        seconds=seconds,
        output_tokens_per_s=output_tokens / seconds,
        first_token_s=Percentiles.of([each.chunks_at[0] - each.sent_at for each in timings]),
        token_gap_s=Percentiles.of(token_gaps),
        chunk_gap_s=Percentiles.of(chunk_gaps),
    )
