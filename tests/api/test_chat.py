import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jinja2
import jsonschema
import openai
import psutil
import pytest
from transformers import AutoTokenizer

from loramux.config import DEFAULT_MODEL
from loramux.errors import AdapterError
from loramux.models.description import ModelDescription
from loramux.text import chat_template
from loramux.text.sandbox import sandbox
from loramux.text.tokenizer import Tokenizer
from tests.api.checks import complete
from tests.api.server import wait_for

HELLO = [{"role": "user", "content": "héllo"}]
SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}, "ok": {"type": "boolean"}},
    "required": ["size", "ok"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["small", "large", 3]}},
}


def chat(client, model="base", messages=HELLO, extra=None, **options):
    extra_body = {"return_token_ids": True, **(extra or {})}
    options = {"temperature": 0, "max_tokens": 12, **options}
    return client.chat.completions.create(
        model=model, messages=messages, extra_body=extra_body, **options
    )


def tokenize(server, **body):
    return server.http.post("/tokenize", json=body).json()["tokens"]


def upload(server, zoo, tmp_path, name, files):
    folder = shutil.copytree(zoo["rank_3"].adapter, tmp_path / name)
    for file, text in files.items():
        (folder / file).write_text(text)
    parts = [("files", (path.name, path.read_bytes())) for path in folder.iterdir()]
    server.http.post("/v1/adapters", data={"name": name}, files=parts).raise_for_status()


def test_a_chat_continues_the_tokens_that_transformers_would_render(server, zoo):
    prompt = AutoTokenizer.from_pretrained(zoo.base("llama")).apply_chat_template(
        HELLO, add_generation_prompt=True, return_dict=False
    )
    reply = chat(server.client, "rank_3", extra={"ignore_eos": True})
    expected = complete(server.client, "rank_3", prompt, 12).choices[0]
    assert reply.choices[0].token_ids == expected.token_ids
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == len(prompt)


@pytest.mark.parametrize("model", [DEFAULT_MODEL, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_templates_render_as_in_transformers(model):
    description = ModelDescription.load(model)
    ours, theirs = Tokenizer.load(description), AutoTokenizer.from_pretrained(description.folder)
    tools = [{"type": "function", "function": {"name": "f", "description": "<é> & 'x'"}}]
    messages = [*HELLO, {"role": "assistant", "content": "Hi "}, {"role": "user", "content": "🙂"}]
    expected = theirs.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False
    )
    assert ours.encode_chat(messages, tools=tools) == expected
    assert ours.render_chat(
        messages[:2], continue_final_message=True
    ) == theirs.apply_chat_template(messages[:2], continue_final_message=True, tokenize=False)


def test_a_streamed_chat_adds_up_with_its_logprobs(server):
    options = {"logprobs": True, "top_logprobs": 3, "extra": {"ignore_eos": True}}
    whole = chat(server.client, max_completion_tokens=9, **options).choices[0]
    chunks = [c.choices[0] for c in chat(server.client, max_tokens=9, stream=True, **options)]
    assert chunks[0].delta.role == "assistant" and chunks[-1].finish_reason == "length"
    assert "".join(chunk.delta.content for chunk in chunks) == whole.message.content
    scored = [entry for chunk in chunks for entry in chunk.logprobs.content]
    assert [entry.token for entry in scored] == [entry.token for entry in whole.logprobs.content]
    assert all(len(entry.top_logprobs) == 3 for entry in scored) and len(scored) == 9
    assert all(entry.top_logprobs[0].token == entry.token for entry in scored)
    content = b"".join(bytes(entry.bytes) for entry in scored).decode(errors="replace")
    assert content == server.tokenizer.decode(whole.token_ids)


def test_text_parts_are_joined_and_other_parts_refused(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    joined = tokenize(server, messages=[{"role": "developer", "content": parts}])
    assert joined == tokenize(server, messages=[{"role": "system", "content": "a\nb"}])
    with pytest.raises(openai.BadRequestError, match="image_url"):
        chat(server.client, messages=[{"role": "user", "content": [{"type": "image_url"}]}])


def test_sampled_output_follows_its_schema(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    reply = chat(
        server.client, "rank_3", response_format=response_format, temperature=2, n=8, max_tokens=60
    )
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"


def test_a_schema_that_cannot_be_enforced_is_refused(server):
    schema = {"name": "x", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat(server.client, response_format={"type": "json_schema", "json_schema": schema})


def test_an_adapters_own_tokens_are_its_alone(server, zoo):
    name = next(entry.name for entry in zoo.matching("llama") if entry.case.vocab_size > 300)
    assert tokenize(server, model=name, prompt="<|extra_0|>") == [300]
    assert max(tokenize(server, prompt="<|extra_0|>")) < 300
    prompt = zoo[name].prompts[0].token_ids
    assert "<|extra_" in complete(server.client, name, prompt).choices[0].text


def test_an_adapters_own_template_and_stop_tokens_apply(server, zoo, tmp_path):
    prompt = tokenize(server, prompt="héllo, world")
    tokens = complete(server.client, "rank_3", prompt).choices[0].token_ids
    files = {
        "chat_template.jinja": "{{ messages[0].content }}, {{ place }}",
        "generation_config.json": json.dumps({"eos_token_id": tokens[3]}),
    }
    upload(server, zoo, tmp_path, "own", files)
    extra = {"chat_template_kwargs": {"place": "world"}}
    choice = chat(server.client, "own", extra=extra).choices[0]
    assert choice.token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert choice.finish_reason == "stop"
    ignoring = chat(server.client, "own", max_tokens=8, extra=extra | {"ignore_eos": True})
    assert ignoring.choices[0].token_ids == tokens


def test_an_adapters_template_cannot_reach_python_or_fill_the_memory(server, zoo, tmp_path):
    templates = {
        "unsafe": "{{ messages.__class__.__base__.__subclasses__() }}",
        "MemoryError": "{{ 'x' * (10**10 + messages|length) }}",
    }
    for cause, template in templates.items():
        upload(server, zoo, tmp_path, cause, {"chat_template.jinja": template})
        with pytest.raises(openai.BadRequestError, match=f"template failed: .*{cause}"):
            chat(server.client, cause)


def test_code_that_comes_with_an_adapter_is_neither_kept_nor_run(server, zoo, tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    upload(
        server, zoo, tmp_path, "code", {"tokenizer_config.json": json.dumps(config), "own.py": code}
    )
    assert tokenize(server, model="code", messages=HELLO) == tokenize(server, messages=HELLO)
    assert not (tmp_path / "ran").exists()
    assert not list(Path(server.settings.state_dir).rglob("*.py"))


def test_a_tokenizer_that_panics_fails_its_own_requests_only(server, zoo, tmp_path):
    saved = json.loads((zoo.base("llama") / "tokenizer.json").read_text())
    saved["decoder"] = {"type": "Strip", "content": "b", "start": 0, "stop": 2}  # runs off "b"
    upload(server, zoo, tmp_path, "panics", {"tokenizer.json": json.dumps(saved)})
    (token_id,) = tokenize(server, prompt="b")
    body = {"model": "panics", "prompt": "a", "logit_bias": {token_id: 100}, "max_tokens": 2}
    for response in (
        server.http.post("/v1/completions", json=body, timeout=20),
        server.http.post("/detokenize", json={"model": "panics", "tokens": [token_id]}),
    ):
        assert response.status_code == 400 and "tokenizer files" in response.text
    assert server.metrics()["loramux_failovers_total",] == 0


def test_slow_templates_do_not_hold_up_other_models(server, zoo, tmp_path, monkeypatch):
    upload(server, zoo, tmp_path, "slow", {"chat_template.jinja": "a"})
    assert tokenize(server, model="slow", prompt="a")
    released = threading.Event()
    monkeypatch.setattr(chat_template, "render_untrusted", lambda *_: released.wait() and "a")
    with ThreadPoolExecutor(40) as pool:  # more than asyncio has threads on any machine
        slow = [pool.submit(tokenize, server, model="slow", messages=HELLO) for _ in range(40)]
        try:
            wait_for(lambda: server.status()["num_requests"] == 40)
            assert server.http.post("/tokenize", json={"messages": HELLO}, timeout=20).is_success
        finally:
            released.set()
    assert all(each.result() for each in slow)


def test_an_error_that_quotes_invalid_unicode_is_still_a_400(server, zoo, tmp_path):
    files = {"chat_template.jinja": r"{{ raise_exception('half \ud800') }}"}
    upload(server, zoo, tmp_path, "half", files)
    response = server.http.post("/v1/chat/completions", json={"model": "half", "messages": HELLO})
    assert response.status_code == 400 and "half" in response.json()["error"]["message"]


def render_untrusted(template, **variables):
    return chat_template.render_untrusted(template, [], variables, continued=False)


def test_an_untrusted_template_is_stopped_at_its_time_limit(monkeypatch):
    monkeypatch.setattr(chat_template, "TIME_LIMIT_S", 0.5)
    with pytest.raises(jinja2.TemplateError, match="limit"):
        render_untrusted("{{ 9 ** (9 ** n) }}", n=9)
    assert render_untrusted("{{ n + 1 }}", n=9) == "10"


def test_added_tokens_without_their_tokenizer_are_refused(server, tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"<new>": 300}')
    with pytest.raises(AdapterError, match="<new>"):
        server.tokenizer.for_adapter(str(tmp_path))


def test_a_renderer_that_was_killed_while_idle_fails_no_request():
    child = psutil.Process(sandbox().call(os.getpid))
    child.kill()
    child.wait()
    assert render_untrusted("b") == "b"
