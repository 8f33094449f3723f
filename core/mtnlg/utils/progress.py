"""The progress display of every command, on stderr: a live bar on a terminal, and an occasional line in a log."""

from __future__ import annotations

import sys
import time
from typing import Any

from rich import progress
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column
from rich.text import Text

from mtnlg.utils.cli import printable

LOG_SECONDS = 10.0


class ProgressDisplay(progress.Progress):
    """Used as rich's `Progress` is: enter it, `add_task`, then `advance` or `update`.

    A task with `total=None` shows its description and the time so far. Descriptions are never read as markup.
    """

    def __init__(self, in_bytes: bool = False) -> None:
        self._status = _StatusColumn(in_bytes)
        self._logged_at = time.monotonic()
        console = Console(stderr=True)
        speed = [progress.TransferSpeedColumn()] if in_bytes else []
        super().__init__(
            *(self._status, progress.BarColumn(), *speed, progress.TimeRemainingColumn()),
            console=console,
            transient=True,
            redirect_stdout=False,  # Results stay on stdout, and forked workers keep plain streams.
            redirect_stderr=False,
            disable=not console.is_interactive,
        )

    def advance(self, task_id: progress.TaskID, advance: float = 1) -> None:
        self.update(task_id, advance=advance)

    def update(self, task_id: progress.TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        if self.disable and time.monotonic() - self._logged_at >= LOG_SECONDS:
            self._logged_at = time.monotonic()
            sys.stderr.write(f"{self._status.render(self._tasks[task_id])}\n")  # One write: threads share the stream.


class _StatusColumn(progress.ProgressColumn):
    def __init__(self, in_bytes: bool) -> None:
        super().__init__(Column(no_wrap=True))
        self._amount = decimal if in_bytes else "{:,}".format

    def render(self, task: progress.Task) -> Text:
        if task.total is None:
            return Text(printable(f"{task.description}, {task.elapsed or 0:.0f} s"))
        done, total = self._amount(int(task.completed)), self._amount(int(task.total))
        return Text(printable(f"{task.description}: {done} of {total}"))
