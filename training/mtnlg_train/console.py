"""Shows a run's progress: a line that is redrawn on a terminal, and plain lines in a log."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, TextIO

from mtnlg.utils.cli import printable

_CLEAR_LINE = "\r\x1b[K"
_BAR_WIDTH = 16
_LOG_LINES_A_RUN = 20
_SECONDS_BETWEEN_LOG_LINES = 30


def clear_live_line() -> None:
    if sys.stdout.isatty():
        print(_CLEAR_LINE, end="", flush=True)


def say(text: str) -> None:
    clear_live_line()
    _print(printable(text), sys.stdout)


def warn(text: str) -> None:
    clear_live_line()
    _print(f"mtnlg-train: warning: {printable(text)}", sys.stderr)


def _print(line: str, stream: TextIO) -> None:
    """A signal to the process group also ends a `tee` that reads the log. The save must still be made."""
    try:
        print(line, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Progress:
    def __init__(self, start_step: int, last_step: int) -> None:
        self._start, self._last = start_step, last_step
        self._stride = max(1, (last_step - start_step) // _LOG_LINES_A_RUN)
        self._began = self._logged = time.monotonic()

    def show(self, metrics: Mapping[str, Any]) -> None:
        step, now = int(metrics["step"]), time.monotonic()
        left = timedelta(seconds=round((now - self._began) / (step - self._start) * (self._last - step)))
        count = f"step {step:>{len(str(self._last))}}/{self._last}"
        skipped = metrics.get("skipped")
        figures = (
            _why_skipped(metrics)
            if skipped
            else (
                f"loss {metrics['loss']:.4f}  {metrics['tokens_per_s']:,.0f} tokens/s  {left} left  "
                f"lr {metrics['lr']:.2e}  norm {metrics['grad_norm']:.3g}"
            )
        )
        due = skipped or step in (self._start + 1, self._last) or step % self._stride == 0
        if due or (not sys.stdout.isatty() and now - self._logged >= _SECONDS_BETWEEN_LOG_LINES):
            say(f"{count}  {figures}")
            self._logged = now
        if "validation_loss" in metrics:
            say(f"{count}  validation {'  '.join(_validation_figures(metrics))}")
        if sys.stdout.isatty() and step < self._last:
            bar = ("#" * (_BAR_WIDTH * step // self._last)).ljust(_BAR_WIDTH, ".")
            line = f"{count} [{bar}] {figures}"
            print(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1], end="", flush=True)


def _validation_figures(metrics: Mapping[str, Any]) -> Iterator[str]:
    for key, value in metrics.items():
        if (name := key.removeprefix("validation_")) not in (key, "tokens"):
            yield f"{name} {value:,.2f}" if name == "perplexity" else f"{name} {value:.4f}"


def _why_skipped(metrics: Mapping[str, Any]) -> str:
    scale = f"; the loss scale is now {metrics['loss_scale']:,.0f}" if "loss_scale" in metrics else ""
    return f"skipped by all ranks: the {'loss' if metrics['loss'] is None else 'gradient'} is not finite{scale}"
