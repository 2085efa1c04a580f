"""One class for each route that runs the model: what to ask, and how to read what came.

`read` gives what the reference checks, or None if too little came. It asserts what needs no
model. `list_heads` gives the parts that name the version, and `count_usage` is for a whole reply.
"""

import itertools
import json

from tests.soak.adapters import VOCAB_SIZE
from tests.soak.reference import Answer, ChatAnswer, PooledAnswer

_WORDS = ("the", "sea", "star", "near", "rose", "é", "42")
_TEMPLATE_TOKENS = 32


def _draw_sampling(rng):
    return {
        "temperature": rng.choice([0, 0, 0.7, 1.5]),
        "seed": rng.randrange(2**31),
        "stream": rng.random() < 0.7,
    }


def _draw_prompt(rng, stems, is_long):
    stem = rng.choice(stems)[: rng.randint(32, 280) if is_long else rng.randint(0, 20)]
    return stem + rng.choices(range(1, VOCAB_SIZE), k=rng.randint(1, 20))


class CompletionQuestion:
    route = "/v1/completions"

    def __init__(self, rng, stems, user):
        is_long = rng.random() < 0.2
        self.body = _draw_sampling(rng) | {
            "prompt": _draw_prompt(rng, stems, is_long),
            "max_tokens": rng.randint(40, 120) if is_long else rng.randint(1, 16),
            "logprobs": rng.choice([None, 0]),
            "ignore_eos": True,
            "return_token_ids": True,
            "user": user,
        }
        if self.body["stream"]:
            self.body["stream_options"] = {"include_usage": True}
        if rng.random() < 0.2:
            self.body["prediction"] = {"type": "content", "content": " ".join(_WORDS)}
        self.most_tokens = len(self.body["prompt"]) + self.body["max_tokens"]

    def list_heads(self, reply):
        return reply.bodies

    def count_usage(self, reply):
        return reply.bodies[-1]["usage"]["total_tokens"]

    def read(self, reply, adapter_number, may_be_aborted):
        body, choices = self.body, [each for b in reply.bodies for each in b["choices"]]
        token_ids = [token_id for choice in choices for token_id in choice["token_ids"]]
        if reply.status == 200:
            was_aborted = may_be_aborted and choices[-1]["finish_reason"] == "abort"
            assert was_aborted or len(token_ids) == body["max_tokens"], f"{len(token_ids)} tokens"
            assert self.count_usage(reply) == len(body["prompt"]) + len(token_ids), "its usage"
        if not token_ids:
            return None
        scored = choices if body["logprobs"] is not None else []
        logprobs = [each for choice in scored for each in choice["logprobs"]["token_logprobs"]]
        sampling = body["temperature"], body["seed"]
        return Answer(adapter_number, body["prompt"], *sampling, token_ids, logprobs)


class TokensQuestion:
    """As a trainer asks for a rollout."""

    route = "/inference/v1/generate"

    def __init__(self, rng, stems, user):
        self._sampling = _draw_sampling(rng) | {"max_tokens": rng.randint(1, 16)}
        del self._sampling["stream"]
        self.body = {
            "token_ids": _draw_prompt(rng, stems, is_long=False),
            "sampling_params": self._sampling | {"ignore_eos": True, "logprobs": 0},
        }
        self.most_tokens = len(self.body["token_ids"]) + self._sampling["max_tokens"]

    def list_heads(self, reply):
        return reply.bodies

    def count_usage(self, reply):
        return reply.bodies[0]["usage"]["total_tokens"]

    def read(self, reply, adapter_number, may_be_aborted):
        (choice,), prompt = reply.bodies[0]["choices"], self.body["token_ids"]
        was_aborted = may_be_aborted and choice["finish_reason"] == "abort"
        assert self.count_usage(reply) == len(prompt) + len(choice["token_ids"]), "its usage"
        assert was_aborted or self.count_usage(reply) == self.most_tokens, "its length"
        if not choice["token_ids"]:
            return None
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        sampling = self._sampling["temperature"], self._sampling["seed"]
        return Answer(adapter_number, prompt, *sampling, choice["token_ids"], logprobs)


class GrammarQuestion:
    """A chat under a schema or with a forced call. Either allows only a few texts."""

    route = "/v1/chat/completions"

    def __init__(self, rng, stems, user):
        # Hundreds of schemas, so that the caches of grammars turn over.
        options = {key: sorted(rng.sample("BCDFG", rng.randint(2, 3))) for key in "XY"}
        schema = {
            "type": "object",
            "properties": {key: {"enum": values} for key, values in options.items()},
            "required": list(options),
            "additionalProperties": False,
        }
        self.objects = [{"X": x, "Y": y} for x, y in itertools.product(*options.values())]
        self.body = _draw_sampling(rng) | {
            "messages": [{"role": "user", "content": rng.choice(_WORDS)}],
            "max_tokens": 64,
            "return_token_ids": True,
            "user": user,
        }
        if self.body["stream"]:
            self.body["stream_options"] = {"include_usage": True}
        if rng.random() < 0.5:
            described = {"name": "x", "schema": schema}
            self.body["response_format"] = {"type": "json_schema", "json_schema": described}
        else:
            tool = {"type": "function", "function": {"name": "F", "parameters": schema}}
            self.body |= {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
        self.most_tokens = 512

    def list_heads(self, reply):
        return reply.bodies

    def count_usage(self, reply):
        return reply.bodies[-1]["usage"]["total_tokens"]

    def read(self, reply, adapter_number, may_be_aborted):
        choices = [each for body in reply.bodies for each in body["choices"]]
        if not (token_ids := [token_id for each in choices for token_id in each["token_ids"]]):
            return None
        prompt, is_call = reply.bodies[0]["prompt_token_ids"], "tools" in self.body
        texts = [[{"name": "F", "arguments": e}] if is_call else e for e in self.objects]
        language = tuple(map(json.dumps, texts))
        if reply.status == 200 and not (may_be_aborted and choices[-1]["finish_reason"] == "abort"):
            assert self.count_usage(reply) == len(prompt) + len(token_ids), "its usage"
            parts = [each.get("message") or each["delta"] for each in choices]
            calls = [call["function"] for part in parts for call in part.get("tool_calls", [])]
            pieces = [e["arguments"] for e in calls] if is_call else [e["content"] for e in parts]
            assert (text := "".join(pieces)) in map(json.dumps, self.objects), f"it is {text!r}"
        sampling = self.body["temperature"], self.body["seed"]
        return Answer(adapter_number, prompt, *sampling, token_ids, [], language)


class _ChatQuestion:
    """These give no token ids, so the reference writes the same answer and compares the text."""

    def __init__(self, rng):
        self.message = " ".join(rng.choices(_WORDS, k=rng.randint(1, 20)))
        self.max_tokens = rng.randint(1, 8)
        self.most_tokens = len(self.message.encode()) + _TEMPLATE_TOKENS + self.max_tokens
        self.body = _draw_sampling(rng)

    def read(self, reply, adapter_number, may_be_aborted):
        if reply.status != 200:
            return None
        num_tokens = self.find_usage(reply)["output_tokens"]
        return ChatAnswer(
            adapter_number,
            self.message,
            self.body["temperature"],
            self.body["seed"],
            min(num_tokens, self.max_tokens) if may_be_aborted else self.max_tokens,
            self.find_text(reply),
            (self.count_usage(reply) - num_tokens, num_tokens),
        )


class ResponsesQuestion(_ChatQuestion):
    route = "/v1/responses"

    def __init__(self, rng, stems, user):
        super().__init__(rng)
        self.body |= {"input": self.message, "max_output_tokens": self.max_tokens, "user": user}

    def list_heads(self, reply):
        if self.body["stream"]:
            return [each["response"] for each in reply.bodies if "response" in each]
        return reply.bodies

    def find_usage(self, reply):
        return self.list_heads(reply)[-1]["usage"]

    def count_usage(self, reply):
        return self.find_usage(reply)["total_tokens"]

    def find_text(self, reply):
        if self.body["stream"]:
            return "".join(each.get("delta", "") for each in reply.bodies)
        return "".join(item["content"][0]["text"] for item in reply.bodies[0]["output"])


class MessagesQuestion(_ChatQuestion):
    route = "/v1/messages"

    def __init__(self, rng, stems, user):
        super().__init__(rng)
        self.body |= {
            "messages": [{"role": "user", "content": self.message}],
            "max_tokens": self.max_tokens,
            "metadata": {"user_id": user},
        }

    def list_heads(self, reply):
        return [each.get("message", each) for each in reply.bodies[:1]]

    def find_usage(self, reply):
        return [each["usage"] for each in reply.bodies if "usage" in each][-1]

    def count_usage(self, reply):
        names = ("input_tokens", "cache_read_input_tokens", "output_tokens")
        return sum(self.find_usage(reply)[name] for name in names)

    def find_text(self, reply):
        if self.body["stream"]:
            return "".join(each.get("delta", {}).get("text", "") for each in reply.bodies)
        return "".join(block["text"] for block in reply.bodies[0]["content"])


class _PooledQuestion:
    def __init__(self, rng, stems, user):
        self.body = {"input": _draw_prompt(rng, stems, rng.random() < 0.2), "user": user}
        self.most_tokens = len(self.body["input"])

    def list_heads(self, reply):
        return reply.bodies

    def count_usage(self, reply):
        return reply.bodies[0]["usage"]["total_tokens"]

    def read(self, reply, adapter_number, may_be_aborted):
        if reply.status != 200:
            return None
        assert self.count_usage(reply) == self.most_tokens, "its usage"
        values = reply.bodies[0]["data"][0][self.field]
        return PooledAnswer(adapter_number, self.body["input"], self.body.get("pooling"), values)


class EmbeddingQuestion(_PooledQuestion):
    route, field = "/v1/embeddings", "embedding"

    def __init__(self, rng, stems, user):
        super().__init__(rng, stems, user)
        self.body["pooling"] = rng.choice(["lasttoken", "mean"])


class ClassifyQuestion(_PooledQuestion):
    route, field = "/classify", "probs"

    def __init__(self, rng, stems, user):
        super().__init__(rng, stems, user)
        self.body["use_activation"] = False
