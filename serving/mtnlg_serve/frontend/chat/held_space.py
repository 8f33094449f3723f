"""White space that a streaming parser holds back, since a marker may follow it."""

from __future__ import annotations

SPACE = " \t\r\n"


class HeldSpace:
    """It is kept in pieces, so that a long run is not read again for each token."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def without_leading(self, text: str) -> str:
        """Holds the space with which `text` starts."""
        rest = text.lstrip(SPACE)
        self._pieces.append(text[: len(text) - len(rest)])
        return rest

    def without_trailing(self, text: str) -> str:
        """Holds the space with which `text` ends. If it has more than space, what was held comes before it."""
        body = text.rstrip(SPACE)
        certain = body and self.release() + body
        self._pieces.append(text[len(body) :])
        return certain

    def release(self) -> str:
        held, self._pieces = "".join(self._pieces), []
        return held
