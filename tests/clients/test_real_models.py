"""Published models, which must choose to call the tool by themselves."""

import json

import pytest

from tests.api.server import Server

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Today's weather in a city", "parameters": SCHEMA}


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("model_id", "dtype", "thinks"),
    [
        ("ibm-granite/granite-4.0-350m", "float32", False),
        ("HuggingFaceTB/SmolLM3-3B", "bfloat16", True),
    ],
)
def test_a_model_calls_a_tool_by_itself(model_id, dtype, thinks, tmp_path):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    options = {"model": "base", "tools": [{"type": "function", "function": WEATHER}]}
    options |= {"messages": messages, "temperature": 0, "max_tokens": 400, "timeout": 1500}
    settings = {"dtype": dtype, "pool_bytes": "256MiB", "step_timeout_s": 600}
    with Server(model_id, tmp_path, **settings) as server:
        (first,) = server.client.chat.completions.create(**options).choices
        (call,) = first.message.tool_calls
        assert (call.function.name, first.finish_reason) == ("get_weather", "tool_calls")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        assert bool(getattr(first.message, "reasoning", "")) == thinks
        assert "think>" not in (first.message.content or "")

        if thinks:  # on two cores each turn of this model takes minutes
            return
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "17 °C"}]
        (second,) = server.client.chat.completions.create(**options).choices
        assert "17" in second.message.content and second.finish_reason == "stop"
