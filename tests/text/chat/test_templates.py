"""Real chat templates: their format is found, and they drop nothing that a request sends."""

import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from loramux.errors import RequestError
from loramux.text.chat.plan import plan_chat
from loramux.text.chat.prompt import render_prompt
from loramux.text.conversation import EFFORTS, Conversation
from tests.text.chat.samples import CALLS, TOOLS, parsed, read, real_template, tokenizer_with

WRITING_CALLS = {
    "hermes": "qwen2_5 qwen3 qwen3_instruct_2507 qwen3_thinking_2507",
    "qwen_xml": "qwen3_coder qwen3_coder_v2 qwen3_5_think qwen3_8 nemotron_3_nano",
    "llama3": "llama3_1 llama3_2",
    "mistral": "mistral_medium_3_5",
}
WRITING_NONE = {
    "phi": "phi4_mini",
    "fallback": "phi3 phi4 llama3 mistral mistral_v2 gemma3 qwen2 smollm2 deepseek_r1_distill",
}
ASK = {"role": "user", "content": "When is high water?"}
OLDER_MISTRAL = (
    "{{ tools }}{% for m in messages %}{% for call in m.tool_calls or [] %}"
    "{% if call.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
    "[TOOL_CALLS] [{{ call | tojson }}]{% else %}{{ m.content }}{% if m.role == 'tool' %}"
    "<{{ m.tool_call_id }}>{% endif %}{% endfor %}{% endfor %}"
)


def rows(table):
    return [(name, format_name) for format_name, names in table.items() for name in names.split()]


def history(calls, **fields):
    written = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": values}}
        for name, values in parsed(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": f"result{index}"}
        for index, each in enumerate(written)
    ]
    return [ASK, {"role": "assistant", "content": "", "tool_calls": written, **fields}, *results]


def prompt(template, messages, **options):
    return render_prompt(Conversation(messages=messages, **options), tokenizer_with(template))


@pytest.mark.parametrize(("name", "format_name"), rows(WRITING_CALLS) + rows(WRITING_NONE))
def test_the_format_is_found_and_all_that_is_sent_reaches_the_prompt(name, format_name):
    messages = history(CALLS, content="Looking.")
    messages += [{"role": "assistant", "content": "Soon."}, {"role": "user", "content": "Thanks"}]
    conversation = Conversation(messages=messages, tools=TOOLS)
    plan = plan_chat(conversation, tokenizer_with(real_template(name)))
    assert plan.tool_use.chat_format.name == format_name
    for text in ("Ask tide", "Ask wait", "Looking.", "Tromsø", "result0", "result1", "Thanks"):
        assert text in plan.prompt


@pytest.mark.parametrize(("name", "format_name"), rows(WRITING_CALLS))
def test_a_history_renders_as_in_transformers_and_its_calls_parse_back(name, format_name):
    template, calls = real_template(name), CALLS[:1] if format_name == "llama3" else CALLS
    messages = history(calls, reasoning_content="Tables know.")
    (expected,), _ = render_jinja_template(
        [messages],
        tools=TOOLS,
        chat_template=template,
        add_generation_prompt=True,
        bos_token="<s>",
        eos_token="</s>",
    )
    assert prompt(template, messages, tools=TOOLS) == expected

    plan = plan_chat(Conversation(messages=[ASK], tools=TOOLS), tokenizer_with(template))
    assert expected.startswith(plan.prompt)
    reply = read(plan.new_reader(), expected.removeprefix(plan.prompt))
    assert parsed(reply.calls) == parsed(calls)
    assert reply.reasoning == ("Tables know." if "Tables know." in expected else "")


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "lfm2_2_5", "glm4moe", "olmo3_instruct"])
def test_a_format_that_is_not_read_is_refused_unless_the_call_is_forced(name):
    tokenizer = tokenizer_with(real_template(name))
    with pytest.raises(RequestError, match="none of these formats"):
        plan_chat(Conversation(messages=[ASK], tools=TOOLS), tokenizer)
    forced = Conversation(messages=[ASK], tools=TOOLS, tool_choice="required")
    assert plan_chat(forced, tokenizer).grammar


def test_llama_gets_each_of_two_calls_with_its_own_result():
    ask, calling, first, second = history(CALLS)
    text = prompt(real_template("llama3_1"), [ask, calling, second, first])
    places = [text.index(each) for each in ('"tide"', "result0", '"wait"', "result1")]
    assert places == sorted(places)


def test_another_providers_call_ids_are_shortened_alike_in_calls_and_results():
    text = prompt(OLDER_MISTRAL, history(CALLS[1:]), tools=TOOLS)
    (call,), _ = json.JSONDecoder().raw_decode(text.partition("[TOOL_CALLS] ")[2])
    assert text.endswith(f"result0<{call['id']}>")


def test_what_a_template_drops_from_this_chat_alone_is_refused():
    template = "{% if messages[0].role != 'system' %}{{ tools }}{{ messages }}{% endif %}"
    system = {"role": "system", "content": "Be brief."}
    with pytest.raises(RequestError, match="leaves the tool 'tide' out"):
        prompt(template, [system, ASK], tools=TOOLS)
    with pytest.raises(RequestError, match="leaves the last tool result out"):
        prompt(template, [system, *history(CALLS)])


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3_5_nothink", "low", {"enable_thinking": True}),
        ("qwen3_8", "low", {"reasoning_effort": "low"}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
    ],
)
def test_reasoning_effort_sets_the_templates_own_switch(name, effort, variables):
    template = real_template(name)
    switched = prompt(template, [ASK], reasoning_effort=effort)
    assert switched == prompt(template, [ASK], template_variables=variables)
    assert switched != prompt(template, [ASK])
    assert all(prompt(template, [ASK], reasoning_effort=each) for each in EFFORTS)
