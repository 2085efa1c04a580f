"""Chat templates, rendered as transformers renders them.

Jinja's sandbox keeps a template away from Python's objects, but not from looping for ever or
filling the memory. The base model's template is the operator's choice and runs in this process.
An adapter's is anybody's, so it runs in a child process with limits on time and memory. That child
is this file run as a script, which is why it imports nothing from loramux.
"""

import contextlib
import functools
import json
import resource
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

TIME_LIMIT_S = 5.0
MEMORY_LIMIT_BYTES = 2**30
MAX_RENDERED_CHARACTERS = 2**25

_idle_children: list[subprocess.Popen[bytes]] = []


def render(template: str, variables: Mapping[str, Any]) -> str:
    """Render a trusted template. Raises `jinja2.TemplateError` with the cause."""
    try:
        return _compile(template).render(variables)
    except jinja2.TemplateError:
        raise
    except Exception as error:  # a template can raise whatever Python's operators can
        raise jinja2.TemplateError(f"{type(error).__name__}: {error}") from None


def render_untrusted(
    template: str, variables: Mapping[str, Any], time_limit_s: float = TIME_LIMIT_S
) -> str:
    """Like `render`, in a child process that is killed at the time limit."""
    question = json.dumps([template, variables]).encode() + b"\n"
    child = _take_child()
    assert child.stdin and child.stdout
    try:
        child.stdin.write(question)
        child.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(child.stdout, selectors.EVENT_READ)
            if not selector.select(time_limit_s):
                raise TimeoutError
        text, failure = json.loads(child.stdout.readline())
    except (OSError, ValueError):
        child.kill()
        child.communicate()
        raise jinja2.TemplateError(
            f"it passed its limit of {time_limit_s:g} s or {MEMORY_LIMIT_BYTES >> 20} MiB"
        ) from None
    _idle_children.append(child)
    if failure is not None:
        raise jinja2.TemplateError(failure)
    return str(text)


def _take_child() -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while (child := _idle_children.pop()).poll() is not None:
            child.communicate()  # it was killed while idle; this closes its pipes
        return child
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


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
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(template)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _answer_parent() -> None:
    if sys.platform == "linux":  # macOS refuses the limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_REAL, 2 * TIME_LIMIT_S)  # in case the parent dies meanwhile
        try:
            text = render(*json.loads(line))
            if len(text) > MAX_RENDERED_CHARACTERS:
                _refuse(f"it wrote more than {MAX_RENDERED_CHARACTERS} characters")
            answer = [text, None]
        except jinja2.TemplateError as error:
            answer = [None, str(error)]
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _answer_parent()
