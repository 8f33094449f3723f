"""What every request leaves behind, on any protocol: an id, a count and a line in the log."""

from __future__ import annotations

import logging
import re
import secrets
from time import monotonic

from mtnlg_serve.api.transport.metrics import Metrics

ID_HEADER = "x-request-id"

_PLAIN_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_log = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, metrics: Metrics, protocol: str, given_id: str | None) -> None:
        self._metrics, self._protocol, self._began = metrics, protocol, monotonic()
        self.id = given_id if given_id and _PLAIN_ID.fullmatch(given_id) else secrets.token_hex(12)

    def report(self, error: Exception) -> None:
        """Log a fault of the server's own."""
        _log.error("request failed", exc_info=error, extra={"fields": {"id": self.id}})

    def end(self, route: str, status: str, routine: bool = False) -> None:
        """`routine` marks a probe or a scrape, which would drown the log."""
        self._metrics.requests.labels(self._protocol, route, status).inc()
        if _log.isEnabledFor(level := logging.DEBUG if routine else logging.INFO):
            fields = {"id": self.id, "protocol": self._protocol, "route": route, "status": status}
            _log.log(level, "request", extra={"fields": fields | {"seconds": round(monotonic() - self._began, 4)}})
