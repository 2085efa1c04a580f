"""A reply means the same however it is split, and none of its text is lost."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loramux.text.chat.events import Arguments, CallAbandoned, CallEnd, CallStart, Reply
from loramux.text.chat.formats.interface import ToolUse
from loramux.text.chat.layout import ThoughtThenAnswer
from loramux.text.chat.reader import ReplyReader
from loramux.text.chat.thinking import THOUGHTS
from tests.text.chat.samples import ALL_FORMATS, CALLS, MARKERS, SCHEMAS, parsed, read

every_format = pytest.mark.parametrize("name", ALL_FORMATS)
HEADERS = {each: f"<|channel|>{each}<|message|>" for each in ("analysis", "commentary", "final")}
NEXT = "<|end|><|start|>assistant"
WAIT = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'


def reader(name, thought=None, **options):
    use = ToolUse(chat_format=ALL_FORMATS[name], tools=SCHEMAS, **options)
    layout = (use.chat_format.layout or ThoughtThenAnswer)(open_thought=thought)
    return ReplyReader(lambda reply: layout.read(reply, use))


@st.composite
def replies(draw, name):
    """Calls, whole or cut at either end, among markers and scraps."""
    calls = st.lists(st.sampled_from(CALLS), min_size=1, max_size=2)
    written = calls.map(ALL_FORMATS[name].write_calls)
    cut = written.flatmap(lambda text: st.slices(len(text)).map(lambda s: text[s.start : s.stop]))
    scraps = st.sampled_from([*MARKERS, *HEADERS.values(), "so", *" \n<{[\"'\\,}])"])
    text = "".join(draw(st.lists(written | cut | scraps, max_size=5)))
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=6)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@every_format
@settings(derandomize=True, deadline=None, max_examples=60)
@given(data=st.data(), thought=st.sampled_from([None, None, THOUGHTS[0]]), several=st.booleans())
def test_any_split_into_chunks_joins_to_the_whole_reply(name, data, thought, several):
    chunks = data.draw(replies(name))
    text = "".join(chunks)
    whole, split, by_character = (
        read(reader(name, thought, several=several), *each) for each in ([text], chunks, text)
    )
    assert whole == split == by_character
    assert all(isinstance(arguments, dict) for _, arguments in parsed(whole.calls))
    if name == "harmony":  # only headers may go
        assert whole.calls or (whole.reasoning + whole.content).count("Tromsø") == text.count(
            "Tromsø"
        )
    elif not (whole.calls or thought or text.lstrip().startswith(tuple(dict(THOUGHTS)))):
        assert whole.content == text


@every_format
def test_written_calls_are_read_back(name):
    text = ALL_FORMATS[name].write_calls(CALLS)
    thinking = (
        f"{HEADERS['analysis']}Hm.{NEXT}" if name == "harmony" else "<think>\nHm.\n</think>\n\n"
    )
    reply = read(reader(name), f"{thinking}{text}\n")
    assert (reply.reasoning, reply.content, parsed(reply.calls)) == ("Hm.", "", parsed(CALLS))


@every_format
def test_arguments_stream_and_a_cut_call_never_has_whole_ones(name):
    text = ALL_FORMATS[name].write_calls(CALLS[:1])
    for end in range(text.index("Tromsø") + len("Tromsø"), len(text)):
        cut = reader(name)
        events = cut.feed(text[:end], last=False)
        assert events[0] == CallStart("tide")
        assert "Tromsø" in "".join(each.text for each in events if isinstance(each, Arguments))
        events += cut.feed("", last=True)
        if CallEnd() not in events:
            assert (
                CallAbandoned() in events and read(reader(name), text[:end]).content == text[:end]
            )
            with pytest.raises(ValueError):
                json.loads("".join(each.text for each in events if isinstance(each, Arguments)))


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "num_calls"),
    [
        (f"<think>Use {WAIT}?</think>{WAIT}", f"Use {WAIT}?", "", 1),
        (f"I need a <tool_call> here. {WAIT}", "", "I need a <tool_call> here. ", 1),
        (f"{WAIT} Done.", "", " Done.", 1),
        (f'<tool_call>{{"name": "tide", "arguments": {{"a": 1</tool_call>{WAIT}', "", None, 1),
        ('<tool_call>{"arguments": {"a": 1}, "id": "x", "name": "wait"}', "", "", 1),
        ('<tool_call>{"name": "wait", "arguments": {"a": NaN}}</tool_call>', "", None, 0),
        ("[THINK]Hm[/THINK]Yes", "Hm", "Yes", 0),
        ("<think>Cut off </thi", "Cut off </thi", "", 0),
        ("Tags: <think>a</think>", "", None, 0),
    ],
)
def test_thinking_text_and_calls_are_told_apart(text, reasoning, content, num_calls):
    reply = read(reader("hermes"), text)
    content = text.removesuffix(WAIT) if content is None else content
    assert (reply.reasoning, reply.content, len(reply.calls)) == (reasoning, content, num_calls)


def test_a_second_call_where_one_is_allowed_is_content():
    reply = read(reader("hermes", several=False), WAIT + WAIT)
    assert (reply.content, reply.calls) == (WAIT, CALLS[1:])


def test_a_document_beside_tools_is_not_taken_for_a_call():
    document = '{"name": "wait"}'
    assert read(reader("llama3", beside_schema=True), document) == Reply("", document, [])


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        (
            "gemma",
            '{a:<|"|>"\\n}<|"|>, b:{c:[1e3,None,true,]}}',
            {"a": '"\\n}', "b": {"c": [1e3, None, True]}},
        ),
        ("gemma", '{"a b": "\\u00e9",<|"|>c<|"|>:-1}', {"a b": "é", "c": -1}),
        ("gemma", "{a:Oban}", None),
        ("gemma", "{a:1 b:2}", None),
        ("gemma", "{a:" + "[" * 5000, None),
        (
            "lfm2",
            r"""(a='it\'s\n\d\xe9\U0001F30A', b="\ud83c\udf0a\/")""",
            {"a": "it's\n\\dé🌊", "b": "🌊/"},
        ),
        ("lfm2", "(a='it's', b={'c': [False, None]},)", {"a": "it's", "b": {"c": [False, None]}}),
        ("lfm2", '(**{"a b": 1})', {"a b": 1}),
        ("lfm2", "('Oban')", None),
        ("lfm2", "(a='x' b='y')", None),
        ("lfm2", "(a=1+1)", None),
        ("lfm2", "(a=NaN)", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_arguments_that_are_not_json_become_json_or_stay_content(name, arguments, expected):
    text = ALL_FORMATS[name].write_calls(CALLS[1:]).replace("{}", "()").replace("()", arguments)
    for reply in (read(reader(name), text), read(reader(name), *text)):
        found = (reply.content, parsed(reply.calls))
        assert found == ((text, []) if expected is None else ("", [("wait", expected)]))


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "num_calls"),
    [
        ("{analysis}Hm{next}{final}Yes", "Hm", "Yes", 0),
        ("{analysis}A{next}{commentary}Wait.{next}{analysis}B{next}{call}", "AB", "Wait.", 1),
        (" to=functions.wait<|channel|>commentary json<|message|>{{}}<|call|>", "", "", 1),
        ("<|channel|>analysis to=functions.wait<|channel|>commentary<|message|>{{}}", "", "", 1),
        ("<|channel|>final <|constrain|>JSON<|message|>{{}}", "", "{}", 0),
        ("{analysis}Hm{next}<|channel|>final", "Hm", "", 0),
        ("<|channel|>analysis to=python<|message|>1+1", "", None, 0),
        ("assistant, without a header", "", None, 0),
    ],
)
def test_harmonys_channels_are_told_apart(text, reasoning, content, num_calls):
    text = text.format(**HEADERS, next=NEXT, call=ALL_FORMATS["harmony"].write_calls(CALLS[1:]))
    expected = Reply(reasoning, text if content is None else content, CALLS[1:] * num_calls)
    assert read(reader("harmony"), text) == read(reader("harmony"), *text) == expected
