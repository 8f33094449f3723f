"""The worker process: loads one engine, then answers JSON lines until its input closes."""

import importlib
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from typing import Any


class OutOfTime(BaseException):
    """Not an Exception, so that no library's handler swallows it."""


def _stop(*_: object) -> None:
    raise OutOfTime


def _serve(reply: Callable[[dict[str, Any]], None], adapter: str, arguments: dict[str, Any]) -> None:
    module = importlib.import_module(adapter)
    with closing(module.Adapter(**arguments)) as engine:
        engine.warm_up()
        signal.signal(signal.SIGALRM, _stop)
        reply({})
        for line in sys.stdin:
            request = json.loads(line)
            start = time.perf_counter()
            try:
                signal.setitimer(signal.ITIMER_REAL, request["time_limit"] if engine.interruptible else 0)
                result = getattr(engine, request["method"])(*request["arguments"])
                signal.setitimer(signal.ITIMER_REAL, 0)
            except OutOfTime:
                result = None
            reply({"seconds": time.perf_counter() - start, "result": result})


def main() -> None:
    # Libraries print to standard output, so the replies move to a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def reply(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        _serve(reply, sys.argv[1], json.loads(sys.argv[2]))
    except Exception as error:
        traceback.print_exc()
        reply({"error": f"{type(error).__name__}: {error}"})


if __name__ == "__main__":
    main()
