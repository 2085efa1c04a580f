"""More ways to run each recipe of docs/clients.md. Each yields the answers of further tool loops.

`recipe` holds the recipe's variables, after it has run.
"""

import asyncio
import json


def openai_chat_completions(recipe):
    messages = [{"role": "user", "content": recipe.QUESTION}]
    options = {"model": recipe.MODEL, "messages": messages, "tools": recipe.tools}
    for _ in range(2):
        with recipe.client.chat.completions.stream(**options) as stream:
            messages.append(message := stream.get_final_completion().choices[0].message)
        for call in message.tool_calls or []:
            result = recipe.tide(call.function.parsed_arguments.port)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    yield message.content


def openai_responses(recipe):
    items = [{"role": "user", "content": recipe.QUESTION}]
    options = {"model": recipe.MODEL, "input": items, "tools": recipe.tools}
    for _ in range(2):
        with recipe.client.responses.stream(**options) as stream:
            response = stream.get_final_response()
        items += response.output
        for call in (each for each in response.output if each.type == "function_call"):
            result = recipe.tide(call.parsed_arguments.port)
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    yield response.output_text


def anthropic(recipe):
    runner = recipe.client.beta.messages.tool_runner(**recipe.options, stream=True)
    yield runner.until_done().content[-1].text


def openai_agents_sdk(recipe):
    import agents

    async def stream(agent):
        run = agents.Runner.run_streamed(agent, recipe.QUESTION)
        async for _ in run.stream_events():
            pass
        return run.final_output

    chatting = recipe.agent.clone(
        model=agents.OpenAIChatCompletionsModel(recipe.MODEL, recipe.client)
    )
    yield agents.Runner.run_sync(chatting, recipe.QUESTION).final_output
    for agent in (recipe.agent, chatting):
        yield asyncio.get_event_loop().run_until_complete(stream(agent))


def pydanticai(recipe):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async def read_events(_, events):
        async for _ in events:
            pass

    provider = AnthropicProvider(base_url=recipe.URL, api_key=recipe.KEY)
    others = [
        OpenAIResponsesModel(recipe.MODEL, provider=recipe.provider),
        AnthropicModel(recipe.MODEL, provider=provider),
    ]
    for model in others:
        yield recipe.agent.run_sync(recipe.QUESTION, model=model).output
    for model in (recipe.agent.model, *others):
        run = recipe.agent.run_sync(recipe.QUESTION, model=model, event_stream_handler=read_events)
        yield run.output


def langchain(recipe):
    for responses, streaming in [(False, True), (True, False), (True, True)]:
        changes = {"streaming": streaming} | (
            {"reasoning": {"summary": "auto"}} if responses else {}
        )
        model = recipe.ChatOpenAI(
            model=recipe.MODEL, base_url=f"{recipe.URL}/v1", api_key=recipe.KEY, **changes
        )
        state = recipe.create_agent(model, [recipe.tide]).invoke({"messages": recipe.QUESTION})
        yield state["messages"][-1].text


def litellm(recipe):
    for prefix, path in {"hosted_vllm": "/v1", "openai": "/v1", "anthropic": ""}.items():
        messages = [{"role": "user", "content": recipe.QUESTION}]
        options = {"model": f"{prefix}/{recipe.MODEL}", "api_base": recipe.URL + path}
        options |= {"api_key": recipe.KEY, "messages": messages, "tools": recipe.tools}
        for _ in range(2):
            chunks = list(recipe.litellm.completion(**options, stream=True))
            message = recipe.litellm.stream_chunk_builder(chunks).choices[0].message
            messages.append(message)
            for call in message.tool_calls or []:
                result = recipe.tide(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        yield message.content
