"""The part of the public surface that no schema declares: what a running server really answers."""

import json
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from loramux.actor import Actor
from loramux.adapters.sources.folder import FolderSource
from loramux_serve import cli
from tests.api.server import read_events, wait_for
from tests.engine.pooled import save_classifier

JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
KEYED_BY_DATA = ("resident", "tenants", "loaded_adapters", "prompt_logprobs[]", "top_logprobs[]")
"""Objects whose keys are names or tokens, and not fields. Chat's `top_logprobs` has fields."""
FIXED_LABELS = ("kind", "use", "tier", "state", "code")
INCIDENTAL_HEADERS = ("date", "server", "content-", "transfer-", "etag", "last-modified", "accept-")

GREEDY = {"model": "sql", "temperature": 0, "max_tokens": 4, "ignore_eos": True}
SCORED = {**GREEDY, "return_token_ids": True, "prompt_logprobs": 1}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
HELLO = [{"role": "user", "content": "Hello"}]
FORCED_CALL = {
    "temperature": 0,
    "messages": HELLO,
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
}
LORAX = {
    "inputs": "Hello",
    "parameters": {
        "adapter_id": "sql",
        "max_new_tokens": 4,
        "ignore_eos_token": True,
        "do_sample": True,
        "seed": 1,
        "details": True,
        "decoder_input_details": True,
        "return_k_alternatives": 1,
    },
}


def describe_json(value, path=""):
    if path:
        yield path if value is None else f"{path} as {JSON_TYPES.get(type(value), 'object')}"
    if isinstance(value, list):
        for item in value:
            yield from describe_json(item, f"{path}[]")
    elif isinstance(value, dict):
        is_keyed = path.endswith(KEYED_BY_DATA) and "content[]" not in path
        for name, inner in value.items():
            yield from describe_json(inner, f"{path}.{'*' if is_keyed else name}".lstrip("."))


def describe_response(label, response):
    media_type = response.headers["content-type"].partition(";")[0]
    label = f"{label} {response.status_code}"
    yield f"{label} is {media_type}"
    for name in response.headers:
        if not name.startswith(INCIDENTAL_HEADERS):
            yield f"{label} sets {name}"
    if media_type == "application/json":
        yield from (f"{label} gives {line}" for line in describe_json(response.json()))
    elif media_type == "text/event-stream":
        for event in read_events(response):
            yield from (f"{label} streams {line}" for line in describe_json(event))
        if response.text.endswith("data: [DONE]\n\n"):
            yield f"{label} ends with [DONE]"


def responses(server, entry, admin_key, user_key):
    names = {"name": "sql", "model": "sql"}

    def call(route, body=None, key=admin_key, **options):
        method, path = route.split()
        url, headers = path.format(**names), {"authorization": f"Bearer {key}"}
        response = server.http.request(method, url, json=body, headers=headers, **options)
        return describe_response(f"{method} {urlsplit(path).path}", response)

    source = str(entry.adapter)
    for stream in ({}, STREAMED):
        text = {**SCORED, **stream, "prompt": "Hello", "logprobs": 1, "echo": True}
        yield from call("POST /v1/completions", text)
        chat = {**SCORED, **stream, "messages": HELLO, "logprobs": True, "top_logprobs": 1}
        yield from call("POST /v1/chat/completions", chat)
        yield from call("POST /v1/chat/completions", {**FORCED_CALL, **stream})
    for stream in ({}, {"stream": True}):
        ask = {"model": "sql", "temperature": 0, **stream}
        for tools in (
            {},
            {"tools": [{"type": "function", "name": "f"}], "tool_choice": "required"},
        ):
            limit = {"max_output_tokens": 60 if tools else 4, "parallel_tool_calls": False}
            yield from call("POST /v1/responses", {**ask, "input": HELLO, **tools, **limit})
        tool = {"name": "f", "input_schema": {"properties": {}, "additionalProperties": False}}
        for tools in ({}, {"tools": [tool], "tool_choice": {"type": "tool", "name": "f"}}):
            limit = {"max_tokens": 60 if tools else 4}
            yield from call("POST /v1/messages", {**ask, "messages": HELLO, **tools, **limit})
    yield from call("POST /v1/messages", {})
    sampling = {"temperature": 0, "max_tokens": 2, "logprobs": 1, "prompt_logprobs": 1}
    tokens = {"model": "sql", "token_ids": [50, 51], "sampling_params": sampling}
    yield from call("POST /inference/v1/generate", tokens)
    yield from call("GET /server_info")
    yield from call("GET /version")
    yield from call("POST /v1/messages/count_tokens", {"messages": HELLO})
    for route in ("POST /", "POST /generate", "POST /generate_stream"):
        yield from call(route, LORAX)
        yield from call(route, {})
    yield from call("POST /", {**LORAX, "stream": True})
    yield from call("POST /tokenize", {"prompt": "Hello", "return_token_strs": True})
    yield from call("POST /v1/embeddings", {"model": "sql", "input": "Hello"})
    for prefix in ("", "/v1"):
        yield from call(f"POST {prefix}/score", {"queries": "Hello", "documents": "Hi"})
    for prefix in ("", "/v1", "/v2"):
        yield from call(f"POST {prefix}/rerank", {"query": "Hello", "documents": ["Hi"]})
    yield from call("POST /detokenize", {"tokens": [50]})

    files = [("files", (file.name, file.read_bytes())) for file in entry.adapter.iterdir()]
    form = {"name": "uploaded", "pinned": "false", "dry_run": "true"}
    for line in call("POST /v1/adapters", data=form, files=files):
        yield line.replace("/v1/adapters", f"/v1/adapters (a form of files, {', '.join(form)})")
    wait_for(lambda: server.status()["replicas"][0]["adapters"]["pool"])
    yield from call("POST /v1/adapters", {"name": "sql", "compose": [{"adapter": "sql"}] * 2})
    yield from call("POST /v1/adapters/{name}/rollback")
    for prefix in ("/v1", ""):
        for _ in ("a success", "a failure"):
            load = {"lora_name": "other", "lora_path": source}
            yield from call(f"POST {prefix}/load_lora_adapter", load)
        for _ in ("a success", "a failure"):
            yield from call(f"POST {prefix}/unload_lora_adapter", {"lora_name": "other"})
    yield from call("POST /skyrl/v1/load_lora_adapter", {"lora_name": "sky", "lora_path": source})
    yield from call("POST /finish_session")
    for path in ["/", "/health", "/metrics", "/v1/status", "/v1/models", "/v1/models/{model}"]:
        yield from call(f"GET {path}")
    yield from call("GET /v1/status/summary")
    yield from call("POST /v1/profile", {"seconds": 0.01})
    yield from call("GET /v1/adapters")
    yield from call("GET /v1/adapters/{name}")
    yield from call("GET /v1/usage")
    yield from call("GET /v1/exports/{model}")
    yield from call("POST /v1/adapters", {"name": "alias", "split": [{"adapter": "base"}]})

    with tempfile.TemporaryDirectory() as scratch:
        judge = FolderSource(save_classifier(entry.base, Path(scratch), 2).folder)
        server.run(server.gateway.admin.add(Actor(), "judge", judge))
    yield from call("POST /classify", {"model": "judge", "input": "Hello"})
    for action in ("pause", "resume", "sleep", "wake_up", "reset_prefix_cache"):
        yield from call(f"POST /{action}")
    yield from call("GET /is_paused")
    yield from call("GET /is_sleeping")

    names["name"] = "acme"
    yield from call("PUT /v1/tenants/{name}", {})
    yield from call("POST /v1/tenants/{name}/keys")
    yield from call("GET /v1/tenants")
    yield from call("GET /v1/tenants/{name}")
    names["id"] = server.run(server.router.describe_tenant("acme")).keys[0].id
    yield from call("DELETE /v1/tenants/{name}/keys/{id}")
    yield from call("DELETE /v1/tenants/{name}")
    names["name"] = "sql"

    yield from call("POST /v1/completions", {"prompt": "Hello", "n": 0})
    yield from call("POST /v1/completions", {"prompt": "Hello"}, key="unknown")
    yield from call("POST /v1/completions", {"prompt": "Hello", "model": "unknown"})
    for _ in ("within its quota", "past it"):
        yield from call("POST /v1/completions", {**GREEDY, "prompt": "Hello"}, key=user_key)
    yield from call("GET /v1/status", key=user_key)
    yield from call("DELETE /v1/adapters/{name}")


def printed(server, entry, admin_key):
    """What the commands print with `--json`."""
    at_server = ["--url", server.url, "--api-key", admin_key]
    load = ["--model", "sql", "--requests", 2, "--max-tokens", 4, "--vocab-size", 300]
    for words, arguments in {
        "adapters check": [entry.adapter, "--model", entry.base],
        "adapters add": ["sql", entry.adapter, "--dry-run", *at_server],
        "adapters list": at_server,
        "adapters show": ["sql", *at_server],
        "adapters history": ["sql", *at_server],
        "usage": at_server,
        "tenants list": at_server,
        "status": at_server,
        "bench": [*load, *at_server],
    }.items():
        result = CliRunner().invoke(cli.app, [*words.split(), *map(str, arguments), "--json"])
        fields = describe_json(json.loads(result.stdout))
        yield from (f"loramux {words} --json prints {field}" for field in fields)


def metrics(server, admin_key):
    server.wait_until_idle()
    response = server.http.get("/metrics", headers={"authorization": f"Bearer {admin_key}"})
    for family in text_string_to_metric_families(response.text):
        for sample in family.samples:
            yield f"{sample.name} is in a {family.type}"
            for label, value in sample.labels.items():
                yield f"{sample.name} by {label}" + (f"={value}" if label in FIXED_LABELS else "")
