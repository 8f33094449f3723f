"""Progress through a model's bytes: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import sys
import time

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TimeRemainingColumn, TransferSpeedColumn

LOG_SECONDS = 10.0


class ByteProgress(Progress):
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._logged = time.monotonic()

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        if self.disable and time.monotonic() - self._logged >= LOG_SECONDS:
            self._logged, task = time.monotonic(), self.tasks[self.task_ids.index(task_id)]
            done, total = decimal(int(task.completed)), decimal(int(task.total or 0))
            sys.stderr.write(f"{task.description}: {done} of {total}\n")  # In one piece, as two threads log.
