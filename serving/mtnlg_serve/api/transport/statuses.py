"""Maps errors to HTTP and gRPC statuses and messages."""

from __future__ import annotations

from typing import NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg_serve import errors

_MAX_MESSAGE_LENGTH = 600  # Characters. gRPC clients drop a status of some kilobytes, once it is percent-encoded.


class Status(NamedTuple):
    http: int
    grpc: str
    code: str | None = None  # In OpenAI's error body.


_STATUSES: dict[type, Status] = {
    errors.BadRequest: Status(400, "INVALID_ARGUMENT"),
    errors.ContextLengthExceeded: Status(400, "INVALID_ARGUMENT", "context_length_exceeded"),
    errors.Unauthorized: Status(401, "UNAUTHENTICATED", "invalid_api_key"),
    errors.Forbidden: Status(403, "PERMISSION_DENIED"),
    errors.NotFound: Status(404, "NOT_FOUND"),
    errors.UnknownModel: Status(404, "NOT_FOUND", "model_not_found"),
    errors.WrongMethod: Status(405, "UNIMPLEMENTED"),
    errors.TimedOut: Status(408, "DEADLINE_EXCEEDED"),
    errors.TooLarge: Status(413, "RESOURCE_EXHAUSTED"),
    errors.Overloaded: Status(429, "RESOURCE_EXHAUSTED", "queue_full"),
    errors.Cancelled: Status(499, "CANCELLED"),
    errors.Unavailable: Status(503, "UNAVAILABLE", "unavailable"),
    Exception: Status(500, "INTERNAL"),
}


def status_of(error: Exception) -> Status:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def message_of(error: Exception) -> str:
    """It may quote a client's input, so it is truncated and made valid Unicode."""
    if not isinstance(error, MtnlgError):
        return "The server failed; its log has the cause."
    message = escape_surrogates(str(error))
    half = _MAX_MESSAGE_LENGTH // 2
    return message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[:half]} ... {message[-half:]}"


def escape_surrogates(text: str) -> str:
    """JSON and file names can hold lone surrogates, which neither pydantic nor protobuf will serialize."""
    return text.encode(errors="backslashreplace").decode()
