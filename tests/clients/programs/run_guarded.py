"""Runs a program, and ends it before it looks up or connects to anything but the test's servers."""

import os
import runpy
import sys
from urllib.parse import urlsplit

ALLOWED = {(address.hostname, address.port) for address in map(urlsplit, os.environ["SERVERS"].split())}


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        target = arguments[1][:2]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        target = (os.fsdecode(arguments[0] or ""), *arguments[1:2])
    else:
        return
    if target not in ALLOWED:
        print(f"{event} to {target}, which is none of the test's servers", file=sys.stderr, flush=True)
        os._exit(3)  # A library could catch an exception.


sys.addaudithook(guard)
runpy.run_path(sys.argv[1], run_name="__main__")
