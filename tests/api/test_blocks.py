"""However a reply's text is split, its streamed blocks join to the whole reply."""

from hypothesis import given, settings
from hypothesis import strategies as st

from loramux.api.blocks import Blocks
from loramux.text.chat.plan import plan_chat
from loramux.text.conversation import Conversation
from tests.text.chat.samples import ALL_FORMATS, CALLS, SCHEMAS, TOOLS, read, tokenizer_with

TOKENIZER = tokenizer_with("{{ tools }}{{ messages }}")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from(list(ALL_FORMATS)), st.sampled_from([(), SCHEMAS]))
def test_the_steps_of_any_split_join_to_the_whole_reply(data, name, eager_tools):
    calls = ALL_FORMATS[name].write_calls(CALLS)
    cut = calls[: data.draw(st.integers(0, len(calls)))]
    text = "".join(
        data.draw(st.lists(st.sampled_from(["<think>So</think>", "Hi ", calls, cut]), max_size=3))
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    messages = [{"role": "user", "content": ""}]
    plan = plan_chat(Conversation(messages=messages, tools=TOOLS, chat_format=name), TOKENIZER)

    blocks, reader = Blocks(eager_tools), plan.new_reader()
    steps = [step for chunk in chunks for step in blocks.feed(reader.feed(chunk, last=False))]
    steps += blocks.feed(reader.feed("", last=True)) + blocks.finish(is_cut_off=False)

    closed, growing = [], None
    for change, block, added in steps:
        assert (growing is None, block.index) == (change == "opened", len(closed))
        growing = (growing or "") + added
        if change == "closed":
            closed.append((block, growing))
            growing = None
    assert growing is None and all(block.text == joined for block, joined in closed)
    assert eager_tools or blocks.kept == [block for block, _ in closed]

    def of(kind):
        return [block for block in blocks.kept if block.kind == kind]

    whole = read(plan.new_reader(), text)
    assert "".join(block.text for block in of("reasoning")) == whole.reasoning
    assert "".join(block.text for block in of("text")) == whole.content
    assert [(block.tool, block.text) for block in of("call")] == whole.calls
