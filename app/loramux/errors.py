"""The errors that loramux raises on purpose. Each message names the cause."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

_LONGEST_QUOTE = 100


class LoramuxError(Exception):
    """The base of them all. `status` and `code` are what an HTTP client is told."""

    status = 500
    code = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class SettingsError(LoramuxError, ValueError):
    """A setting is unknown, out of range, or does not fit this model or machine."""

    code = "invalid_settings"


class ModelError(LoramuxError):
    """The base model cannot be served exactly."""

    code = "invalid_model"


class RequestError(LoramuxError, ValueError):
    """The request is at fault."""

    status = 400
    code = "invalid_request"


class ContextLengthError(RequestError):
    """The prompt and the output do not fit in the context. Clients match on the wording."""

    code = "context_length_exceeded"


class AdapterError(LoramuxError):
    """An adapter cannot be found, read or served exactly."""

    status = 400
    code = "invalid_adapter"


class UnknownAdapterError(AdapterError):
    """No adapter has that name or version."""

    status = 404
    code = "model_not_found"


class NotFoundError(RequestError):
    """No tenant or key has that name."""

    status = 404
    code = "not_found"


class UnavailableError(LoramuxError):
    """The server cannot take the request now; the same request may succeed later."""

    status = 503
    code = "unavailable"


class DeadlineError(UnavailableError):
    """The request's first token cannot come within its deadline."""

    code = "deadline_exceeded"


class DamagedAdapterError(UnavailableError):
    """The store's copy of an adapter version is no longer what was stored."""

    def __init__(self, message: str, *, version: str = "") -> None:
        super().__init__(message, "model")
        self.version = version


class ModelChangedError(UnavailableError):
    """This part of the server is left over from a deployment of another model."""


class AuthenticationError(LoramuxError):
    """The API key is missing or unknown."""

    status = 401
    code = "invalid_api_key"


class ForbiddenError(LoramuxError):
    """The caller is known, but may not do this."""

    status = 403
    code = "forbidden"


class TooLargeError(RequestError):
    """The request, or the adapter that it carries, is past a size limit."""

    status = 413
    code = "too_large"


class OverloadedError(LoramuxError):
    """A queue or a tenant's quota is full. Try again after `retry_after_s`."""

    status = 429
    code = "rate_limit_exceeded"

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    """Say which adapter an `AdapterError` is about, since its files do not know their name."""
    try:
        yield
    except AdapterError as error:
        raise type(error)(f"Adapter {name!r}: {error.message}", error.param) from None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the nearest known one, if any is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def explain(error: ValidationError, known: Iterable[str]) -> tuple[str, str | None]:
    """Turn pydantic's first complaint into one sentence, and the field that it concerns."""
    first = error.errors()[0]
    parts = [str(part)[:_LONGEST_QUOTE] for part in first["loc"]]
    field = ".".join(parts)
    if first["type"] == "extra_forbidden":
        return f"Unknown name {field!r}{suggest(parts[-1], known)}", field
    reason = first["msg"].removeprefix("Value error, ")
    return (f"{field}: {reason}", field) if field else (reason, None)
