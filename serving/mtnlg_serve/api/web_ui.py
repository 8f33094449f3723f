"""The page at `/`. Its files are static and hold no secret, so they are served without the API key."""

from __future__ import annotations

from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response
from starlette.routing import Route

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these the browser refuses to parse any string as markup, so model output can only become text.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
]
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def web_ui_routes() -> list[Route]:
    """`/`, and an exact route under `/static/` for each of its assets."""
    routes = []
    for file in files(__package__).joinpath("static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/static/{file.name}"
            routes.append(Route(path, Response(file.read_bytes(), 200, _HEADERS, media_type), methods=["GET"]))
    return routes
