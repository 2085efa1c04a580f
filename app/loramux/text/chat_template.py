"""Chat templates, rendered as transformers' `apply_chat_template` renders them.

Jinja's sandbox keeps a template away from Python's objects, but not from looping for ever or
filling the memory. The base model's template is the operator's choice and runs in this process.
An adapter's is anybody's, so it runs in a child process with limits on time and memory.
"""

import functools
import json
import uuid
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn, TypeVar

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loramux.concurrency.fork_server import ChildDiedError
from loramux.concurrency.limits import Limits
from loramux.text.messages import (
    Message,
    append_text,
    fill_description,
    fill_message,
    fill_tool,
    join_parts,
    part_texts,
)
from loramux.text.sandbox import MEMORY_LIMIT_BYTES, sandbox

TIME_LIMIT_S = 5.0
MAX_RENDERED_CHARACTERS = 2**25

Variables = Mapping[str, Any]
_Result = TypeVar("_Result")


def render(template: str, messages: list[Message], variables: Variables, continued: bool) -> str:
    """Render a trusted template. Raises `jinja2.TemplateError` with the cause.

    With `continued`, the text stops at the end of the last message, for the model to go on from.
    """
    if not continued:
        return _render_parts(template, messages, variables)
    # Where the space after the mark is lost, the template trims, so it would trim the message too.
    mark = uuid.uuid4().hex
    marked = [*messages[:-1], append_text(messages[-1], f"{mark} ")]
    text, found, rest = _render_parts(template, marked, variables).rpartition(mark)
    if not found:
        _refuse("it leaves out the last message, which is to be continued")
    return text if rest.startswith(" ") else text.rstrip()


def render_untrusted(
    template: str, messages: list[Message], variables: Variables, continued: bool
) -> str:
    """Like `render`, in a child process that is killed at the time limit."""
    return call_untrusted(
        functools.partial(_render_briefly, template, messages, variables, continued)
    )


def call_untrusted(call: Callable[[], _Result]) -> _Result:
    """Run a function that renders, under the limits of one rendering."""
    limits = Limits(wall_s=TIME_LIMIT_S, memory_bytes=MEMORY_LIMIT_BYTES)
    try:
        return sandbox().call(limits.apply, call)
    except ChildDiedError:
        _refuse(f"it passed its limit of {TIME_LIMIT_S:g} s or {MEMORY_LIMIT_BYTES >> 20} MiB")


def _render_briefly(
    template: str, messages: list[Message], variables: Variables, continued: bool
) -> str:
    text = render(template, messages, variables, continued)
    if len(text) > MAX_RENDERED_CHARACTERS:
        _refuse(f"it wrote more than {MAX_RENDERED_CHARACTERS} characters")
    return text


def _render_parts(template: str, messages: list[Message], variables: Variables) -> str:
    """Content in text parts stays so in the roles where the template reads parts.

    Elsewhere the parts are joined: the template would fail, print the list, or print nothing.
    """
    roles = {str(each.get("role")) for each in messages if part_texts(each) is not None}
    read = {role for role in roles if _reads_parts(template, messages, variables, role)}
    sent = [each if str(each.get("role")) in read else join_parts(each) for each in messages]
    return _render_fields(template, sent, variables)


def _reads_parts(template: str, messages: list[Message], variables: Variables, role: str) -> bool:
    """Try a part with one field too many: its text must come out, and that field must not."""
    text, field = uuid.uuid4().hex, uuid.uuid4().hex
    probe = {"content": [{"type": "text", "text": text, field: ""}]}
    probed = [
        each | probe
        if each.get("role") == role and part_texts(each) is not None
        else join_parts(each)
        for each in messages
    ]
    try:
        rendered = _render_fields(template, probed, variables)
    except jinja2.TemplateError:
        return False
    return text in rendered and field not in rendered


def _render_fields(template: str, messages: list[Message], variables: Variables) -> str:
    """Optional fields stay absent, unless the template cannot do without them."""
    tried = {**variables, "messages": messages}
    for fill in (fill_tool, fill_description):
        try:
            return _run(template, tried)
        except jinja2.TemplateError:
            tried["messages"] = [fill_message(each) for each in messages]
            if isinstance(tools := tried.get("tools"), list):
                tried["tools"] = [fill(each) for each in tools]
    return _run(template, tried)


def _run(template: str, variables: Variables) -> str:
    try:
        return _compile(template).render(variables)
    except jinja2.TemplateError as error:
        _refuse(str(error))  # its subclasses do not all survive the way back from the child
    except Exception as error:  # a template can raise whatever Python's operators can
        _refuse(f"{type(error).__name__}: {error}")


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


@functools.lru_cache(maxsize=64)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(template)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message) from None
