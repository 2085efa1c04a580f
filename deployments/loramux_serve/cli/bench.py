"""`loramux bench`."""

import asyncio
import dataclasses
import json
from typing import Annotated

import typer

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
    requests: Annotated[int, typer.Option(min=1)] = 512,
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
    from loramux.bench.load_generator import Percentiles, run_load

    base, *listed = [card["id"] for card in Client(url, api_key).call("GET", "/v1/models")["data"]]
    adapters = model or listed
    traffic = traffic or (f"uniform:{len(adapters)}" if adapters else "none")
    try:
        workload = make_workload(traffic, requests, seed, vocab_size)
    except ValueError as error:
        raise RequestError(str(error)) from None
    if int(traffic.partition(":")[2] or 0) > len(adapters):
        raise RequestError(f"The traffic {traffic} needs more than these {len(adapters)} adapters")
    load = [
        (
            base if each.adapter is None else adapters[each.adapter],
            each.prompt[:max_tokens],
            min(each.output_len, max_tokens or each.output_len),
        )
        for each in workload
    ]
    result = asyncio.run(
        run_load(
            url,
            load,
            requests_per_s=rate,
            api_key=api_key,
            seed=seed,
            temperature=temperature,
            top_p=top_p,
        )
    )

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
    print(f"{requests} requests ({traffic}), {result.output_tokens} tokens, {result.seconds:.1f} s")
    print(f"Throughput           {result.output_tokens_per_s:,.0f} output tokens/s")
    for label, (p50, p99) in latencies.items():
        print(f"{label}  p50 {p50 * 1000:,.1f} ms, p99 {p99 * 1000:,.1f} ms")
