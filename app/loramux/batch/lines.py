"""One line of a batch's input, and the line of output that answers it."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import orjson
import xxhash
from pydantic import BaseModel, ConfigDict, StrictInt, ValidationError, field_validator

from loramux.errors import RequestError, explain

ID_PREFIX = "batch_req_"
MAX_LINE_LENGTH = 32 * 2**20
"""As for a request's body."""
ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/generate", "/tokenize", "/detokenize"),
)
"""Those that change nothing, so that a request may be sent twice and a file can do no harm."""

CustomId = str | int


class RawReply(NamedTuple):
    status: int
    content: bytes
    request_id: str = ""
    retry_after_s: float = 1.0

    @property
    def body(self) -> Any:
        try:
            return orjson.loads(self.content)
        except orjson.JSONDecodeError:  # a proxy's page
            return self.content[:1000].decode(errors="replace")

    def explain(self) -> dict[str, Any]:
        """The code and the message of an error in any dialect."""
        body = self.body
        found = body.get("error", body) if isinstance(body, dict) else body
        details = found if isinstance(found, dict) else {"message": found}
        code = details.get("code") or details.get("type") or f"http_{self.status}"
        return {"code": code, "message": str(details.get("message", details))}


class _BatchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    custom_id: str | StrictInt
    method: Literal["POST"] = "POST"
    url: str
    body: dict[str, Any]

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        if url not in ROUTES:
            raise ValueError(f"a batch takes only {', '.join(ROUTES)}")
        return url

    @field_validator("body")
    @classmethod
    def _check_body(cls, body: dict[str, Any]) -> dict[str, Any]:
        if body.get("stream"):
            raise ValueError("a batch cannot stream")
        return body


class Line(NamedTuple):
    id: str
    """From its place and its text, so that an output can be told from another input's."""
    number: int
    custom_id: CustomId | None = None
    url: str = ""
    body: bytes = b""
    fault: str | None = None

    @classmethod
    def parse(cls, number: int, text: str) -> "Line":
        content = text.encode(errors="surrogatepass")
        line = cls(ID_PREFIX + xxhash.xxh3_128_hexdigest(content, seed=number), number)
        try:
            fields = _load(text)
            if type(custom_id := fields.get("custom_id")) in (str, int):
                line = line._replace(custom_id=custom_id)
            request = _BatchRequest.model_validate(fields)
            return line._replace(url=request.url, body=orjson.dumps(request.body))
        except ValidationError as error:
            return line._replace(fault=explain(error, _BatchRequest.model_fields)[0])
        except (RequestError, orjson.JSONEncodeError) as error:
            return line._replace(fault=str(error))

    def write_fault(self) -> bytes:
        error = {"code": RequestError.code, "message": f"Line {self.number}: {self.fault}"}
        return self._write(None, error)

    def write_reply(self, reply: RawReply) -> bytes:
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        return self._write(response, None if reply.status == 200 else reply.explain())

    def _write(self, response: object, error: object) -> bytes:
        fields = {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}
        return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


def number_lines(texts: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank, without the byte-order marks that joining files leaves."""
    stripped = (text.strip("\ufeff \t\r\n") for text in texts)
    return ((number, text) for number, text in enumerate(stripped, 1) if text)


def _load(text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE_LENGTH:
        raise RequestError(f"It is past the limit of {MAX_LINE_LENGTH} characters")
    try:
        fields = orjson.loads(text.encode())
    except UnicodeError:
        raise RequestError("It is not UTF-8") from None
    except orjson.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.colno}"
        raise RequestError(f"It is not one whole JSON object: {cause}") from None
    if not isinstance(fields, dict):
        raise RequestError("It is not a JSON object")
    return fields
