"""The body of a Chat Completions request, and the `Conversation` that it means."""

import dataclasses
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from loramux.api.body import Body, Items
from loramux.api.openai.bodies import GenerationBody, LogprobCount
from loramux.api.openai.chat_messages import Function, Message, Tool, for_template
from loramux.gateway import limits
from loramux.sampling import SamplingParams
from loramux.text.conversation import Conversation, Effort, Verbosity
from loramux.text.messages import TOOL_NAME


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1, max_length=limits.MAX_TOOLS)


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedFunction(Body):
    name: str = Field(pattern=TOOL_NAME)


class TemplateFields(Body):
    """The fields that go into a chat template."""

    messages: Items[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    tools: Items[Tool] = Field([], max_length=limits.MAX_TOOLS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None

    def conversation(self) -> Conversation:
        as_variable = self.chat_template_kwargs.get("continue_final_message")  # vLLM takes it there
        return Conversation(
            messages=for_template(self.messages),
            tools=[tool.as_sent() for tool in self.tools],
            strict_tools=frozenset(
                each.function.name for each in self.tools if each.function.strict
            ),
            reasoning_effort=self.reasoning_effort,
            verbosity=self.verbosity,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message or as_variable is True,
            template_variables=self.chat_template_kwargs,
        )


class ChatBody(GenerationBody, TemplateFields):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    modalities: Items[Literal["text"]] = []

    # What `tools` and `tool_choice` replaced. The reply then has one `function_call`.
    functions: Items[Function] = Field([], max_length=limits.MAX_TOOLS)
    function_call: Literal["none", "auto"] | NamedFunction | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.functions or self.function_call:
            if self.tools or self.tool_choice != "auto":
                raise ValueError("give functions and function_call, or tools and tool_choice")
            self.tools = [_as_tool(each.as_sent()) for each in self.functions]
            choice = self.function_call or "auto"
            self.tool_choice = choice if isinstance(choice, str) else _as_tool(dict(choice))
            self.parallel_tool_calls = False
        return self

    def conversation(self) -> Conversation:
        choice, allowed = self._choose_tools()
        return dataclasses.replace(
            super().conversation(),
            tool_choice=choice,
            allowed_tools=frozenset(each.function.name for each in allowed) if allowed else None,
            parallel_tool_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, Tool),
            response_schema=self.response_schema,
            add_special_tokens=self.add_special_tokens,
        )

    def _choose_tools(self) -> tuple[Literal["none", "auto", "required"], list[Tool]]:
        """The mode, and the tools that it is limited to, if any."""
        choice = self.tool_choice
        if isinstance(choice, Tool):
            return "required", [choice]
        if isinstance(choice, AllowedToolsChoice):
            return choice.allowed_tools.mode, choice.allowed_tools.tools
        return choice, []

    def chat_params(self) -> SamplingParams:
        limit = self.max_completion_tokens
        return self.sampling_params(
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


def _as_tool(function: dict[str, Any]) -> Tool:
    return Tool.model_validate({"type": "function", "function": function})
