"""The API key and the TLS certificate, for both HTTP and gRPC."""

from __future__ import annotations

import hashlib
import hmac
import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from mtnlg.errors import MtnlgError
from mtnlg_serve.errors import Unauthorized

KEY_VARIABLE = "MTNLG_API_KEY"


class Tls(NamedTuple):
    cert: Path
    key: Path


class AuthConfig:
    def __init__(self, api_key: str | None, tls_cert: Path | None, tls_key: Path | None) -> None:
        key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            origin = KEY_VARIABLE if api_key is None else "--api-key"
            raise MtnlgError(f"{origin} is empty, or has a space or a character beyond ASCII. Choose another key.")
        self._digest = None if key is None else _digest(key)
        self.has_key = key is not None
        if (tls_cert is None) != (tls_key is None):
            raise MtnlgError("TLS needs both --tls-cert and --tls-key.")
        self.tls = _checked(Tls(tls_cert, tls_key)) if tls_cert and tls_key else None

    def check(self, headers: Mapping[str, str]) -> None:
        """The key may come as OpenAI's clients send it, or as Anthropic's do."""
        if self._digest is not None:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(_digest(key.strip()), self._digest) for key in keys):
                raise Unauthorized("The API key is missing or wrong. Send the header 'authorization: Bearer KEY'.")


def _digest(key: str) -> bytes:
    """Digests are compared, so that timing does not leak even the key's length."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _checked(tls: Tls) -> Tls:
    def refuse_password() -> NoReturn:
        raise MtnlgError(f"--tls-key {tls.key} is encrypted. Give a key without a passphrase.")

    for flag, path in zip(("--tls-cert", "--tls-key"), tls, strict=True):
        if not (path.is_file() and os.access(path, os.R_OK)):
            raise MtnlgError(f"{flag} {path} is not a file that can be read.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls.cert, tls.key, refuse_password)
    except ssl.SSLError as error:
        raise MtnlgError(
            f"--tls-cert and --tls-key do not load ({error.reason or 'not PEM'}). Give a PEM certificate and its key."
        ) from None
    return tls
