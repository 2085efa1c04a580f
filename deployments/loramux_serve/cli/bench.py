"""`loramux bench`."""

import asyncio
import dataclasses
import json
from typing import Annotated

import typer

from loramux.bench.traffic import KINDS, Traffic, TrafficRequest, make_traffic
from loramux.bench.workload import DEFAULT_VOCAB_SIZE, make_workload
from loramux.errors import RequestError
from loramux_serve.cli.client import DEFAULT_URL, ApiKey, AsJson, Client, Url


def bench(
    traffic: Annotated[
        str | None,
        typer.Option(help="none, uniform:N or zipf:N over N adapters; default: uniform over all"),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", help="An adapter to use; default: those the server lists"),
    ] = None,
    workload: Annotated[
        str | None,
        typer.Option(help="; ".join(f"{letter}: {kind.purpose}" for letter, kind in KINDS.items())),
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help="Default: 512, or all of the workload's")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(min=0, help="Poisson arrivals a second; default: all at once")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Cut prompts and outputs to this length")
    ] = None,
    vocab_size: Annotated[
        int,
        typer.Option(
            min=1, help=f"Prompts use ids below this; the published runs use {DEFAULT_VOCAB_SIZE}"
        ),
    ] = 32_000,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Load any OpenAI-compatible server with random prompts and outputs of 8 to 512 tokens."""
    from loramux.bench.load_generator import LoadResult, Percentiles, run_load

    base, *listed = [card["id"] for card in Client(url, api_key).call("GET", "/v1/models")["data"]]
    adapters = model or listed
    if workload and (traffic or rate or temperature or top_p != 1):
        raise RequestError("A --workload has its own --traffic, --rate, --temperature and --top-p")
    traffic = workload or traffic or (f"uniform:{len(adapters)}" if adapters else "none")
    if workload:
        drawn = _draw_workload(workload, len(adapters), seed, vocab_size)
    else:
        drawn = _draw_traffic(traffic, len(adapters), requests or 512, seed, vocab_size)
    models = adapters if adapters and traffic != "none" else [base]

    def send(batch: list[TrafficRequest]) -> LoadResult:
        load = [
            (
                models[each.adapter],
                each.prompt[:max_tokens],
                min(each.output_len, max_tokens or each.output_len),
            )
            for each in batch
        ]
        sending = run_load(
            url,
            load,
            requests_per_s=rate,
            api_key=api_key,
            seed=seed,
            temperature=temperature,
            top_p=top_p,
            arrivals_s=[each.arrives_s for each in batch] if workload else None,
            sampling=drawn.sampling,
        )
        return asyncio.run(sending)

    if drawn.histories:
        send(drawn.histories)
    result = send(drawn.requests[:requests])

    latencies = {
        "Time to first token": result.first_token_s,
        "Time between tokens": result.token_gap_s,
        "Time between chunks": result.chunk_gap_s,
    }
    if as_json:
        fields = dataclasses.asdict(result).items()
        named = {k: v._asdict() if isinstance(v, Percentiles) else v for k, v in fields}
        print(json.dumps({"traffic": traffic, **named}, indent=2))
        return
    sent = f"{result.num_requests} requests ({traffic})"
    print(f"{sent}, {result.output_tokens} tokens, {result.seconds:.1f} s")
    print(f"Throughput           {result.output_tokens_per_s:,.0f} output tokens/s")
    for label, (p50, p99) in latencies.items():
        print(f"{label}  p50 {p50 * 1000:,.1f} ms, p99 {p99 * 1000:,.1f} ms")


def _draw_workload(letter: str, num_adapters: int, seed: int, vocab_size: int) -> Traffic:
    if letter not in KINDS:
        raise RequestError(f"The workloads are {', '.join(KINDS)}, not {letter!r}")
    return make_traffic(letter, max(num_adapters, 1), seed, vocab_size)


def _draw_traffic(
    traffic: str, num_adapters: int, count: int, seed: int, vocab_size: int
) -> Traffic:
    try:
        drawn = make_workload(traffic, count, seed, vocab_size)
    except ValueError as error:
        raise RequestError(str(error)) from None
    if int(traffic.partition(":")[2] or 0) > num_adapters:
        raise RequestError(f"The traffic {traffic} needs more than these {num_adapters} adapters")
    requests = [TrafficRequest(prompt, length, adapter or 0) for prompt, length, adapter in drawn]
    return Traffic(requests, sampling={}, histories=[])
