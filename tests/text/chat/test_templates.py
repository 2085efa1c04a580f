"""Real chat templates: their format is found, and they drop nothing that a request sends."""

import json
from typing import get_args

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from loramux.config import ChatFormatName
from loramux.errors import RequestError
from loramux.sampling import SamplingParams
from loramux.text.chat.plan import plan_chat
from loramux.text.chat.prompt import render_prompt
from loramux.text.conversation import EFFORTS, Conversation
from tests.text.chat.samples import (
    ALL_FORMATS,
    CALLS,
    TOOLS,
    parsed,
    read,
    real_template,
    tokenizer_with,
)

WRITING_CALLS = {
    "hermes": "qwen2_5 qwen3 qwen3_instruct_2507 qwen3_thinking_2507",
    "qwen_xml": "qwen3_coder qwen3_coder_v2 qwen3_5_think qwen3_8 nemotron_3_nano",
    "llama3": "llama3_1 llama3_2",
    "mistral": "mistral_medium_3_5",
    "gemma": "gemma4 gemma4_v5 gemma4_v10",
    "lfm2": "lfm2_v2 lfm2_2_5 lfm2_2_5_v3 lfm2_2_5_v4",
    "harmony": "gptoss",
}
WRITING_NONE = {
    "phi": "phi4_mini",
    "lfm2": "lfm2 lfm2_v3",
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
    template = real_template(name)
    calls = CALLS[:1] if format_name in ("llama3", "harmony") else CALLS
    messages = history(calls, reasoning_content="Tables know.", thinking="Tables know.")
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
    start = plan.prompt.removesuffix("<|channel>thought\n<channel|>")  # not in earlier turns
    assert expected.startswith(start)
    reply = read(plan.new_reader(), expected.removeprefix(start))
    assert parsed(reply.calls) == parsed(calls)
    assert reply.reasoning == ("Tables know." if "Tables know." in expected else "")


@pytest.mark.parametrize("name", ["glm4moe", "olmo3_instruct"])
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
        ("gemma4", "low", {"enable_thinking": True}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("gptoss", "max", {"reasoning_effort": "high"}),
    ],
)
def test_reasoning_effort_sets_the_templates_own_switch(name, effort, variables):
    template = real_template(name)
    switched = prompt(template, [ASK], reasoning_effort=effort)
    assert switched == prompt(template, [ASK], template_variables=variables)
    assert switched != prompt(template, [ASK])
    assert all(prompt(template, [ASK], reasoning_effort=each) for each in EFFORTS)


def test_gpt_oss_gets_text_and_reasoning_beside_a_call_and_a_tool_without_a_description():
    messages = history(CALLS[1:], content="Looking.", reasoning_content="Tables know.")
    tools = [{"type": "function", "function": {"name": "wait"}}]
    text = prompt(real_template("gptoss"), messages, tools=tools)
    assert all(each in text for each in ("type wait", "Looking.", "Tables know.", "result0"))


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "gemma3", "mistral_v2", "qwen3"])
def test_every_system_message_reaches_the_prompt_in_its_place(name):
    roles = ["system", "developer", "user", "assistant", "system", "user", "system"]
    messages = [{"role": role, "content": f"Text{index}"} for index, role in enumerate(roles)]
    text = prompt(real_template(name), messages)
    places = [text.index(each["content"]) for each in messages]
    assert places == sorted(places)
    assert name != "qwen3" or text.count("<|im_start|>system") == 4  # it can show them as they are


def test_a_format_can_be_set_in_place_of_the_one_found():
    assert set(get_args(ChatFormatName)) == set(ALL_FORMATS)
    conversation = Conversation(messages=[ASK], tools=TOOLS, chat_format="hermes")
    plan = plan_chat(conversation, tokenizer_with(real_template("phi3")))
    assert "<tool_call>" in plan.prompt
    assert read(plan.new_reader(), ALL_FORMATS["hermes"].write_calls(CALLS)).calls == CALLS


@pytest.mark.parametrize(
    ("name", "token"), [("gemma4", "<|tool_response>"), ("gptoss", "<|call|>")]
)
def test_a_model_stops_where_it_hands_over_to_its_tools(name, token):
    tokenizer = tokenizer_with(real_template(name), with_markers=True)
    plan = plan_chat(Conversation(messages=[ASK], tools=TOOLS), tokenizer)
    assert list(plan.with_stops(SamplingParams()).stop_token_ids) == tokenizer.encode(token)
