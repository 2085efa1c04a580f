"""An engine that says what a test tells it to."""

import dataclasses

from loramux.engine.messages import Output
from tests.api.echo_engine import END, EchoEngine


class ScriptedEngine(EchoEngine):
    """Answers each request with the next tokens in `scripts`, and then always with the last."""

    limits = dataclasses.replace(EchoEngine.limits, max_model_len=2**17)
    scripts = ()

    def _answer(self, request):
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        for count, token_id in enumerate([*script, END], 1):
            reason = "stop" if token_id == END else None
            reason = reason or ("length" if count == request.params.max_tokens else None)
            yield Output(request.id, token_id, reason)


def saying(server, *texts):
    """The client of a server whose models will answer these texts in turn."""
    encode = server.tokenizer.encode
    ScriptedEngine.scripts = [encode(text, add_special_tokens=False) for text in texts]
    return server.client
