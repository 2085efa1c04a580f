"""One choice of a chat completion: a reply's events in OpenAI's layout, whole or as deltas."""

from typing import Any

from loramux.api.openai import logprobs
from loramux.api.openai.chat_body import ChatBody
from loramux.gateway.chat import Chat
from loramux.results import Completion
from loramux.text.chat.events import Arguments, CallStart, Event, join_events, new_call_id
from loramux.text.messages import tool_call


class MessageWriter:
    def __init__(self, body: ChatBody, chat: Chat, index: int) -> None:
        self._body, self._chat, self._index = body, chat, index
        self._tokenizer = chat.generation.model.tokenizer
        self._is_first = True
        self._num_started_calls = 0

    def __call__(self, completion: Completion) -> dict[str, Any]:
        reason: str | None = completion.finish_reason
        message = self._write_message(self._chat.read(self._index, completion))
        if self._is_first:
            message.update(role="assistant", refusal=None)
            self._is_first = False
        if reason and self._chat.ending(self._index) == "calls":
            reason = "function_call" if self._body.functions else "tool_calls"
        choice: dict[str, Any] = {
            "delta" if self._body.stream else "message": message,
            "logprobs": None,
            "finish_reason": reason,
        }
        if self._body.logprobs:
            choice["logprobs"] = logprobs.for_chat(
                self._tokenizer, completion, self._body.return_tokens_as_token_ids
            )
        if completion.prompt_logprobs:
            choice["prompt_logprobs"] = logprobs.for_prompt(
                self._tokenizer, self._chat.prompt, completion.prompt_logprobs
            )
        return choice

    def _write_message(self, events: list[Event]) -> dict[str, Any]:
        reply = join_events(events)
        message: dict[str, Any] = {"content": reply.content}
        if reply.reasoning:  # clients disagree on its name
            message.update(reasoning_content=reply.reasoning, reasoning=reply.reasoning)
        if self._body.stream:
            calls = self._write_call_deltas(events)
        else:
            calls = [tool_call(new_call_id(), *call) for call in reply.calls]
        if calls and self._body.functions:
            message.update(content=reply.content or None, function_call=calls[0]["function"])
        elif calls:
            message.update(content=reply.content or None, tool_calls=calls)
        return message

    def _write_call_deltas(self, events: list[Event]) -> list[dict[str, Any]]:
        deltas: list[dict[str, Any]] = []
        for event in events:
            if isinstance(event, CallStart):
                deltas.append(
                    {"index": self._num_started_calls, **tool_call(new_call_id(), event.name, "")}
                )
                self._num_started_calls += 1
            elif isinstance(event, Arguments):
                if not deltas:
                    index = self._num_started_calls - 1
                    deltas.append({"index": index, "function": {"arguments": ""}})
                deltas[-1]["function"]["arguments"] += event.text
        return deltas
