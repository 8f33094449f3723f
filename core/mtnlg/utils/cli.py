"""How every command reads its flags, reports errors and exits."""

from __future__ import annotations

import argparse
import io
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from mtnlg.errors import MtnlgError, suggestion
from mtnlg.utils.os_errors import explain


class Parser(argparse.ArgumentParser):
    """Flags are never abbreviated, so that a new one cannot break a script."""

    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, **options)
        self._subcommands: dict[str, Parser] = {}
        if " " not in prog:
            self.add_argument(
                "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print it and exit"
            )

    def add_subparsers(self, **options: Any) -> Any:
        action = super().add_subparsers(**options)
        self._subcommands = action.choices
        return action

    def error(self, message: str) -> NoReturn:
        kind, _, given = message.partition(": ")
        if kind == "unrecognized arguments" and given.startswith("--"):
            flag = given.split()[0].partition("=")[0]
            known = {name for parser in (self, *self._subcommands.values()) for name in parser._option_string_actions}
            if flag not in known and (advice := suggestion(flag, known)).endswith("?"):
                message = f"there is no flag {flag}. {advice}"
        name = self.prog.split()[0]
        self.exit(2, f"{name}: error: {printable(message)}\nSee {self.prog} --help.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version  # Too slow to import for every command.

        print(f"{parser.prog} {version('mtnlg')}")
        parser.exit()


def whole_number(text: str, minimum: int = 0) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"expected a whole number of {minimum} or more, got {text!r}")
    return int(text)


def positive_int(text: str) -> int:
    return whole_number(text, minimum=1)


def printable(text: str) -> str:
    """Escape control characters, so that text from a user's file cannot send escape sequences to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def unwind_on_termination() -> None:
    """Makes SIGTERM and SIGHUP raise SystemExit, so that every `finally` runs. The status is 128 + the signal."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:  # Under nohup, SIGHUP stays ignored.
            signal.signal(stop, lambda number, _: sys.exit(128 + number))


def run_command(name: str, body: Callable[[], int | None]) -> NoReturn:
    """Run a command's body and exit: with 1 and a plain message on a user's error, with 130 on Ctrl-C."""
    from mtnlg.utils.hub import resolving_once

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Printing must not fail in an ASCII locale.
    try:
        with resolving_once():
            status = body() or 0
        sys.stdout.flush()
        sys.exit(status)
    except (MtnlgError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _stdout_is_closed():
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        print(f"{name}: error: {printable(explain(error))}", file=sys.stderr)
        sys.exit(1)
    except MemoryError:
        print(f"{name}: error: out of memory. Free some, raise the limit on it, or ask for less.", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print(f"{name}: interrupted", file=sys.stderr)
        sys.exit(130)


def _stdout_is_closed() -> bool:
    """Whether stdout's reader has closed the pipe, as `head` does. That is not an error."""
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))
