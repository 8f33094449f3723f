"""Imported first by each program: the servers' addresses, and a guard against reaching any other."""

import os
import sys
from urllib.parse import urlsplit

CHAT, EMBEDDER, RERANKER = sys.argv[1:4]
MODEL = "tiny"
QUESTION = "What is the weather in Paris?"
WEATHER = "It is sunny, at 21 degrees."
TOO_LONG = "word " * 9000

_ALLOWED = {(address.hostname, address.port) for address in map(urlsplit, (CHAT, EMBEDDER, RERANKER))}


def _guard(event, arguments):
    """Ends the process before the look-up or the connection is made. A library could catch an exception."""
    if event in ("socket.connect", "socket.sendto"):
        target = arguments[1][:2]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        target = (os.fsdecode(arguments[0] or ""), *arguments[1:2])
    else:
        return
    if target not in _ALLOWED:
        print(f"{event} to {target}, which is none of the test's servers", file=sys.stderr, flush=True)
        os._exit(3)


sys.addaudithook(_guard)
