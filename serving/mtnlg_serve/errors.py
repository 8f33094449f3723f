"""The ways in which a request can fail. Each protocol maps them to its own statuses."""

from __future__ import annotations

from pydantic import ValidationError

from mtnlg.errors import MtnlgError
from mtnlg.utils.validation import describe

NOT_SPACE = r"[^\s\x1c-\x1f]"  # In pydantic's and the grammars' patterns, \s lacks four that `str.strip` removes.
_MOST_MISTAKES = 10_000  # pydantic can only spell out all of them, and that would hold up the event loop.


class BadRequest(MtnlgError):
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    @classmethod
    def from_validation(cls, error: ValidationError) -> BadRequest:
        if error.error_count() > _MOST_MISTAKES:
            return cls(f"The request has {error.error_count():,} mistakes. Send a small part of it, to see the first.")
        place = error.errors()[0]["loc"]
        message = describe(error).replace(f"String should match pattern '{NOT_SPACE}'", "it is blank. Give some text")
        return cls(f"{message}.", str(place[0]) if place else None)


class UnknownModel(BadRequest):
    pass


class Unauthorized(MtnlgError):
    pass


class NotFound(MtnlgError):
    pass


class WrongMethod(MtnlgError):
    pass


class TooLarge(MtnlgError):
    pass


class TimedOut(MtnlgError):
    pass


class Cancelled(MtnlgError):
    """The client has left, or has asked to stop."""


class Overloaded(MtnlgError):
    """The queue is full; the same request may succeed later."""


class Unavailable(MtnlgError):
    """The engine is loading, stopping or dead."""


class NumericalFault(MtnlgError):
    """The model's output for one request was not finite."""
