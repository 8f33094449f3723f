"""The routes of the protocols that are translated to chat."""

from __future__ import annotations

from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.transport.http_endpoint import Operation


def protocol_operations(engine: AsyncEngine) -> list[Operation]:
    return []
