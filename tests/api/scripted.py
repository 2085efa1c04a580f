"""An engine that says what a test tells it to."""

import dataclasses
import shutil

from loramux.engine.messages import Output
from loramux.errors import LoramuxError
from tests.api.echo_engine import END, EchoEngine
from tests.api.server import Server
from tests.text.chat.samples import real_template

_LAST_MESSAGE = (
    "{% for tool in tools or [] %}{{ tool.function.values() | join }}{% endfor %}"
    "{{ messages[-1].content }}"
)
_MARKS = {
    "hermes": "<tool_call>",
    "llama": "ipython",
    "mistral": "[TOOL_CALLS]",
    "thinking": "<tool_call><think>",
    "unknown": "",
}
FAILURE, ABORT = -1, -2
"""In a script: where the request fails, and where a pause ends it."""


class ScriptedEngine(EchoEngine):
    """Answers each request with the next tokens in `scripts`, and then always with the last."""

    limits = dataclasses.replace(EchoEngine.limits, max_model_len=2**17)
    scripts = ()

    def _answer(self, request):
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        for count, token_id in enumerate([*script, END], 1):
            if token_id == ABORT:
                yield Output(request.id, None, "abort")
            if token_id == FAILURE:
                yield Output(request.id, None, "stop", error=LoramuxError("It broke"))
            reason = "stop" if token_id == END else None
            reason = reason or ("length" if count == request.params.max_tokens else None)
            yield Output(request.id, token_id, reason)


def scripted_server(zoo, folder):
    """Its models have a template each: Qwen3's own, or the least that shows a family's format."""
    templates = {name: _LAST_MESSAGE + mark for name, mark in _MARKS.items()}
    for name, template in (templates | {"qwen3": real_template("qwen3")}).items():
        adapter = shutil.copytree(zoo["rank_3"].adapter, folder / "adapters" / name)
        (adapter / "chat_template.jinja").write_text(template)
    dirs = [folder / "adapters"]
    return Server(zoo.base("llama"), folder / "state", ScriptedEngine, adapter_dirs=dirs)


def last_request(server):
    (replica,) = server.replicas.values()
    return replica.engine.requests[-1]


def last_prompt(server):
    return server.tokenizer.decode(last_request(server).prompt_token_ids)


def saying(server, *texts):
    """The client of a server whose models will answer these texts in turn."""
    encode = server.tokenizer.encode
    ScriptedEngine.scripts = [encode(text, add_special_tokens=False) for text in texts]
    return server.client
