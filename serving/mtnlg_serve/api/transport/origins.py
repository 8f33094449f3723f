"""Keeps other sites' pages, in a browser that can reach it, from using a server that has no key."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from mtnlg.errors import MtnlgError
from mtnlg_serve.errors import Forbidden

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s?#@]+")
_HOST = re.compile(r"\*|(\*\.)?[\w.-]+", re.ASCII)
_DEFAULT_PORTS = re.compile(r"(^http://.*):80$|(^https://.*):443$")
# Nobody can register a name under these, so no stranger can point one at this server.
_PRIVATE_NAMES = ("*.localhost", "*.local", "*.internal", "*.home.arpa", "*.lan", "*.svc")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip", "via")


class SitePolicy:
    def __init__(self, origins: Sequence[str], hosts: Sequence[str], listen_host: str) -> None:
        self.origins = [_DEFAULT_PORTS.sub(r"\1\2", origin.lower().removesuffix("/")) for origin in origins]
        if wrong := [origin for origin in self.origins if not _ORIGIN.fullmatch(origin)]:
            raise MtnlgError(f"--allow-origin {wrong[0]!r} is not an origin. Give one like http://localhost:3000.")
        names = [_split(host)[0] for host in hosts]
        if wrong := [host for host, name in zip(hosts, names, strict=True) if "/" in host or not _is_host(name)]:
            raise MtnlgError(f"--allow-host {wrong[0]!r} is not a host name. Give one like llm.example.com.")
        self._names = (*names, *_PRIVATE_NAMES, listen_host.lower(), socket.gethostname().lower())

    def check(self, headers: Mapping[str, str], is_http_1_0: bool, port: int, is_exposed: bool, has_tls: bool) -> None:
        """Raises `Forbidden`. `is_exposed` says whether the server listens beyond loopback."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name, named_port = _split(host)
        is_known = has_tls or _is_known(name, self._names)  # With TLS, a browser checks the name itself.
        if is_known and origin is None:
            return
        is_proxied = is_http_1_0 or any(header in headers for header in _PROXY_HEADERS)  # nginx speaks HTTP/1.0.
        # A page can point its own name at this server (DNS rebinding), and can forge a proxy's headers. But it cannot
        # hide its origin when it posts, nor the port that it uses, nor claim https.
        if not (
            is_known
            or (is_exposed and origin is None)
            or (is_proxied and (named_port or 80) != port)
            or origin == f"https://{host}"
        ):
            raise Forbidden(
                f"This server has no API key, and does not know the host {name[:100]!r}. "
                "Start it with --allow-host and that name, or with --api-key."
            )
        if origin is not None and not self._admits(origin.lower(), host, headers, is_proxied):
            raise Forbidden(
                f"This server has no API key, and does not serve pages from {origin[:100]!r}. "
                "Start it with --allow-origin and that origin."
            )

    def _admits(self, origin: str, host: str, headers: Mapping[str, str], is_proxied: bool) -> bool:
        if origin in self.origins or "*" in self.origins or origin.partition("://")[2] == host:
            return True
        # A proxy may have changed Host. A browser lets another site send none of these without our consent.
        is_json = headers.get("content-type", "").lower().startswith("application/json")
        is_own = headers.get("sec-fetch-site") == "same-origin" or "x-requested-with" in headers
        return is_own or (is_proxied and is_json)


def _split(host: str) -> tuple[str, int | None]:
    """The name and the port of a Host header."""
    name, colon, port = host.lower().rpartition(":")
    has_port = bool(colon) and port.isascii() and port.isdecimal() and len(port) <= 5
    return (name if has_port else host.lower()).removesuffix("."), int(port) if has_port else None


def _is_host(name: str) -> bool:
    return bool(_HOST.fullmatch(name)) or _is_address(name)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


@lru_cache(64)
def _is_known(name: str, patterns: tuple[str, ...]) -> bool:
    """A name with no dot, such as a container's, is not on the internet."""
    return "." not in name or _is_address(name) or any(fnmatchcase(name, pattern) for pattern in patterns)
