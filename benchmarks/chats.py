"""Workload W as chats, with tools or with a schema in every request. `served.py` runs it.

Each prompt is truncated to its length in W, so the model does the same work as without. What is
left is the price of templates, of reading for calls, and of grammars.
"""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from loramux.bench.load_generator import run_load

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}\n{% endfor %}assistant: "
)
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},  # random weights would never end a string
        "size": {"enum": ["small", "medium", "large"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 9999},
        "urgent": {"type": "boolean"},
    },
    "required": ["name", "size", "count", "urgent"],
    "additionalProperties": False,
}
RECORDS = {"type": "array", "items": RECORD, "minItems": 64}
"""Longer than any answer of W."""


def tools(strict: bool) -> list[dict[str, Any]]:
    function = {"description": "Places an order", "parameters": RECORD, "strict": strict}
    return [{"type": "function", "function": {"name": f"order_{n}", **function}} for n in range(8)]


CASES: dict[str, dict[str, Any]] = {
    "8 tools": {"tools": tools(strict=False)},
    "8 strict tools": {"tools": tools(strict=True)},
    "a schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": RECORDS}}},
}


def write_template(model: Path) -> None:
    (model / "chat_template.jinja").write_text(TEMPLATE)


def measure(
    url: str, model: Path, requests: Sequence[tuple[str, list[int], int]]
) -> Iterator[tuple[str, float]]:
    """Each case's name and output tokens/s."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def as_chat(fields: dict[str, Any], prompt: list[int]) -> dict[str, Any]:
        messages = [{"role": "user", "content": tokenizer.decode(prompt)}]
        return {"messages": messages, "truncate_prompt_tokens": len(prompt), **fields}

    for name, fields in CASES.items():
        warm_up = [(adapter, prompt, 4) for adapter, prompt, _ in requests[:64]]
        for batch in (warm_up, requests):
            result = asyncio.run(run_load(url, batch, as_chat=partial(as_chat, fields)))
        yield name, result.output_tokens_per_s
