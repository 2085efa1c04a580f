"""The text, tokens, offsets, logprobs and usage of a reply agree, under any mix of options.

The engine repeats each prompt, so the tests choose what is generated.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from loramux.engine.messages import Output
from loramux.results import TokenLogprobs
from tests.api.echo_engine import END, EchoEngine
from tests.api.server import Server, read_events
from tests.text import folders

ROOM = 40
"""Without `max_tokens`, a sequence ends after this many tokens, as it does in a full pool."""
SPECIAL = "\0"
"""In a drawn text, stands for the tokenizer's BOS, which is a special token."""

TEXT = st.lists(
    st.sampled_from(["a", "the", " sea", " ", "é", "🙂", SPECIAL]), min_size=1, max_size=6
)
STOP = st.lists(st.sampled_from(["a", "e", " s", "é", SPECIAL]), min_size=1, max_size=2)
OPTIONS = st.fixed_dictionaries(
    {"max_tokens": st.integers(0, 24)},
    optional={
        "n": st.just(2),
        "stop": st.lists(STOP.map("".join), max_size=2),
        "ignore_eos": st.just(True),
        "skip_special_tokens": st.just(False),
        "include_stop_str_in_output": st.just(True),
    },
)
quickly = settings(derandomize=True, deadline=None, max_examples=100)


def score(token_id):
    return TokenLogprobs(-1 - token_id / 1024, {})


class ScoringEngine(EchoEngine):
    @staticmethod
    def _answer(request):
        params, prompt = request.params, request.prompt_token_ids
        scores = None if params.prompt_logprobs is None else [None, *map(score, prompt[1:])]
        room = ROOM if params.max_tokens is None else params.max_tokens
        for _, output in zip(range(room), EchoEngine._answer(request), strict=False):
            yield output._replace(logprobs=score(output.token_id), prompt_logprobs=scores)
            scores = None
        yield Output(request.id, None, "length", prompt_logprobs=scores)


@pytest.fixture(scope="module", params=[folders.llama_3, folders.llama_2])
def echo(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    base = folders.save_base(folder / "base", request.param)
    (base / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with Server(base, folder / "state", ScoringEngine, random_weights=True) as server:
        server.theirs = AutoTokenizer.from_pretrained(base)
        yield server


def spell(echo, drawn):
    return "".join(drawn).replace(SPECIAL, echo.theirs.bos_token)


def spell_options(echo, options):
    return options | {"stop": [spell(echo, stop) for stop in options.get("stop", [])]}


def continuation(theirs, token_ids, skip):
    """What the tokens add to other text."""
    before = theirs.encode("the", add_special_tokens=False)
    return theirs.decode([*before, *token_ids], skip_special_tokens=skip).removeprefix("the")


def expect(theirs, prompt, options):
    """The tokens, text and finish reason, by decoding afresh after every token.

    The text is None where it would end inside a character, which decoders mark as they like.
    """
    skip, limit = options.get("skip_special_tokens", True), options["max_tokens"]
    token_ids = (prompt * limit if options.get("ignore_eos") else [*prompt, END])[:limit]
    for count in range(1, len(token_ids) + 1):
        so_far = token_ids[:count]
        if so_far[-1] == END:
            return so_far, continuation(theirs, so_far[:-1], skip), "stop"
        matches = []
        shown, spelled = (continuation(theirs, so_far, each) for each in (skip, False))
        for stop in options["stop"]:
            names_special = theirs.bos_token in stop
            before, found, _ = (spelled if names_special else shown).partition(stop)
            if found:
                before = before.replace(theirs.bos_token, "") if skip else before
                matches.append((before, stop))
        if matches:
            keep = options.get("include_stop_str_in_output")
            first = min(len(before) for before, _ in matches)
            texts = {before + stop * bool(keep) for before, stop in matches if len(before) == first}
            return so_far, texts.pop() if len(texts) == 1 else None, "stop"
    text = continuation(theirs, token_ids, skip)
    return token_ids, None if "\ufffd" in text else text, "length"


def add_up(whole, part):
    if isinstance(whole, dict):
        return whole | {name: add_up(whole.get(name), value) for name, value in part.items()}
    return whole + part if isinstance(whole, str | list) else part


def ask_both_ways(echo, route, body):
    """The whole reply, once the same request as a stream has added up to it."""
    body = {"return_token_ids": True, **body}
    whole = echo.http.post(route, json=body).json()
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = read_events(echo.http.post(route, json=body | streaming))
    streamed = {}
    for (choice,) in (chunk["choices"] for chunk in chunks):
        index = choice.pop("index")
        choice = {"message" if name == "delta" else name: choice[name] for name in choice}
        streamed[index] = add_up(streamed.get(index), choice)
    assert streamed == {choice.pop("index"): choice for choice in whole["choices"]}
    assert last["usage"] == whole["usage"]
    return whole


def assert_usage(reply, prompt, token_ids, n):
    counts = [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
    assert counts == [len(prompt), n * len(token_ids), len(prompt) + n * len(token_ids)]
    assert reply["choices"] == reply["choices"][:1] * n


def assert_offsets(text, tokens, offsets):
    """From each offset to the next lies that token's text, or what is shown of it."""
    assert offsets == sorted(offsets) and all(0 <= offset <= len(text) for offset in offsets)
    ends = [*offsets[1:], len(text)] if offsets else []
    for token, start, end in zip(tokens, offsets, ends, strict=True):
        part = text[start:end]
        if token.startswith("bytes:"):
            assert len(part) <= 1 and (not part or not part.isascii())
        elif end == len(text):  # a stop string may have cut it
            assert token.startswith(part) or token == f" {part}"
        else:  # a special token may be left out, and so may the space put in front of a text
            assert part in (token, token.removeprefix(" ")) or (token[0], part) == ("<", "")


@quickly
@given(drawn=TEXT, options=OPTIONS, echoed=st.booleans(), as_ids=st.booleans())
def test_the_parts_of_a_completion_agree(echo, drawn, options, echoed, as_ids):
    given_text, options = spell(echo, drawn), spell_options(echo, options)
    prompt = echo.theirs.encode(given_text)
    body = {"prompt": prompt if as_ids else given_text, "echo": echoed, "logprobs": 0, **options}
    reply = ask_both_ways(echo, "/v1/completions", body)

    choice, (token_ids, text, reason) = reply["choices"][0], expect(echo.theirs, prompt, options)
    prompt_text = echo.theirs.decode(prompt) if as_ids else given_text
    assert (choice["token_ids"], choice["finish_reason"]) == (token_ids, reason)
    assert text is None or choice["text"] == prompt_text * echoed + text
    assert_usage(reply, prompt, token_ids, options.get("n", 1))

    scores = choice["logprobs"]
    expected = [score(each).logprob for each in prompt * echoed + token_ids]
    assert scores["token_logprobs"] == ([None, *expected[1:]] if echoed else expected)
    pairs = zip(scores["tokens"], scores["token_logprobs"], strict=True)
    assert scores["top_logprobs"] == [logprob and {token: logprob} for token, logprob in pairs]
    unechoed = "" if echoed or as_ids else given_text
    assert scores["text_offset"][:1] in ([], [len(unechoed)])
    assert_offsets(unechoed + choice["text"], scores["tokens"], scores["text_offset"])


@settings(quickly, max_examples=40)
@given(drawn=TEXT, options=OPTIONS)
def test_the_parts_of_a_chat_agree(echo, drawn, options):
    content, options = spell(echo, drawn), spell_options(echo, options)
    prompt = echo.theirs.encode(content, add_special_tokens=False)
    body = {"messages": [{"role": "user", "content": content}], "logprobs": True, **options}
    reply = ask_both_ways(echo, "/v1/chat/completions", body)

    choice, (token_ids, text, reason) = reply["choices"][0], expect(echo.theirs, prompt, options)
    assert (choice["token_ids"], choice["finish_reason"]) == (token_ids, reason)
    assert text is None or choice["message"]["content"] == text
    assert_usage(reply, prompt, token_ids, options.get("n", 1))
    scored = choice["logprobs"]["content"]
    assert [each["logprob"] for each in scored] == [score(each).logprob for each in token_ids]
    spelled = b"".join(bytes(each["bytes"]) for each in scored).decode(errors="replace")
    assert "\ufffd" in spelled or spelled == continuation(echo.theirs, token_ids, skip=False)


@settings(quickly, max_examples=40)
@given(drawn=TEXT, options=OPTIONS)
def test_the_tokens_of_loraxs_reply_add_up_to_its_text(echo, drawn, options):
    parameters = {
        "details": True,
        "stop": spell_options(echo, options)["stop"],
        "max_new_tokens": options["max_tokens"] if options["max_tokens"] > 12 else None,
        "ignore_eos_token": options.get("ignore_eos"),
    }
    body = {"inputs": spell(echo, drawn), "parameters": parameters}
    whole = echo.http.post("/generate", json=body).json()
    events = read_events(echo.http.post("/generate_stream", json=body))
    assert events[-1]["generated_text"] == whole["generated_text"]
    assert events[-1]["details"]["generated_tokens"] == len(whole["details"]["tokens"])
    for tokens in (whole["details"]["tokens"], [event["token"] for event in events]):
        shown = [token["text"] for token in tokens if not token["special"]]
        assert "".join(shown) == whole["generated_text"]


def test_a_stop_string_that_is_a_special_token_ends_the_text(echo):
    special = echo.theirs.bos_token
    body = {"prompt": f"the sea{special}a", "add_special_tokens": False, "stop": special}
    choice = echo.http.post("/v1/completions", json=body).json()["choices"][0]
    assert (choice["text"].strip(), choice["finish_reason"]) == ("the sea", "stop")


def test_echoed_offsets_count_neither_a_bos_nor_a_prefix_space(echo):
    body = {"prompt": "the sea", "echo": True, "logprobs": 0, "max_tokens": 1}
    scores = echo.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
    assert scores["text_offset"][:2] == [0, 0] and scores["text_offset"][-1] == len("the sea")


def test_asking_for_tools_does_not_bring_special_tokens_into_the_text(echo):
    template = f"{{{{ tools[0].function.name }}}}{echo.theirs.bos_token}e"
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": [{"role": "user", "content": "a"}], "tools": tools}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(echo.tokenizer.templates, "tool_use", template)
        reply = echo.http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["content"].replace(" ", "") == "fe"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_charged_once_however_many_sequences_continue_it(zoo, tmp_path, stream):
    # A minute's tokens admit three such requests, and only one if each is charged 16 times.
    tenants = {"acme": {"keys": ["acme-key"], "tokens_per_minute": 500}}
    body = {"prompt": [5] * 200, "n": 16, "max_tokens": 1, "stream": stream}
    with Server(zoo.base("llama"), tmp_path, EchoEngine, tenants=tenants) as server:
        server.http.headers["authorization"] = "Bearer acme-key"
        for count in (1, 2, 3):
            assert server.http.post("/v1/completions", json=body).status_code == 200
            server.wait_until_idle()
            totals = server.metrics()
            assert totals["loramux_tokens_total", "prompt", "acme"] == 200 * count
            assert totals["loramux_tokens_total", "generated", "acme"] == 16 * count
        assert server.http.post("/v1/completions", json=body).status_code == 429
