"""What a rank is doing, in memory that it shares with the process that watches it."""

from __future__ import annotations

import ctypes
import mmap
import time
from collections import deque

from mtnlg_train.config.recipe import Recipe

_STEPS_REMEMBERED = 50
_STEP_TIMES_ALLOWED = 10
_LEAST_SECONDS = 60.0
_SECONDS_TO_SAVE = 600.0
_SAVE_TIMES_ALLOWED = 3
_SLOW_DISK_BYTES_A_SECOND = 100e6
_SECONDS_TO_START = 1800.0
_LONGEST_TICK = 1.0


class Heartbeat(ctypes.Structure):
    _fields_ = (
        ("beats", ctypes.c_uint64),
        ("step", ctypes.c_uint64),
        ("allowance", ctypes.c_double),  # Seconds until the next beat is overdue.
        ("stop_signal", ctypes.c_int),  # The one that asked for a save and an exit, or 0.
        ("stopped_early", ctypes.c_bool),
        ("activity", ctypes.c_char * 40),
    )

    @classmethod
    def shared(cls) -> Heartbeat:
        """One that forked children share."""
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    def beat(self, activity: str, step: int, allowance: float) -> None:
        """`activity` completes "The rank died ...", with {} for the step."""
        self.activity, self.step, self.allowance = activity.encode(), step, allowance
        self.beats += 1

    @property
    def when(self) -> str:
        return str(self.activity.decode().replace("{}", str(self.step))) or "while standing by"


class Deadlines:
    """Beats a pulse with allowances that follow the run's own times for a step and a save.

    A rank that moves on waits for the others under its next allowance, so a long activity must end in a collective.
    """

    def __init__(self, heartbeat: Heartbeat, recipe: Recipe, checkpoint_bytes: int = 0) -> None:
        self._heartbeat, self._recipe, self._checkpoint_bytes = heartbeat, recipe, checkpoint_bytes
        self._longest_save = 0.0
        self._durations: deque[float] = deque(maxlen=_STEPS_REMEMBERED)

    def starting(self, activity: str = "while starting", step: int = 0) -> None:
        self._heartbeat.beat(activity, step, max(_SECONDS_TO_START, self._recipe.stall_timeout or 0))

    def training(self, step: int) -> None:
        first, last = self._recipe.profile or (0, 0)
        if self._durations and not first <= step <= last:
            self._heartbeat.beat("in step {}", step, self._allowance())
        else:  # The first step may compile kernels and open connections, and a trace can take minutes to write.
            self.starting("in step {}", step)

    def trained(self, seconds: float) -> None:
        self._durations.append(seconds)

    def validating(self, step: int, batches: float) -> None:
        self._heartbeat.beat("while validating step {}", step, self._allowance(batches))

    def saving(self, step: int) -> None:
        by_size = self._checkpoint_bytes / _SLOW_DISK_BYTES_A_SECOND
        seconds = max(_SECONDS_TO_SAVE, self._allowance(), _SAVE_TIMES_ALLOWED * self._longest_save or by_size)
        self._heartbeat.beat("while saving step {}", step, seconds)

    def saved(self, seconds: float) -> None:
        self._longest_save = max(self._longest_save, seconds)

    def _allowance(self, steps: float = 1.0) -> float:
        usual = max(self._durations, default=0) * max(1.0, steps)
        return self._recipe.stall_timeout or max(_LEAST_SECONDS, _STEP_TIMES_ALLOWED * usual)


class StallTimer:
    """Times how long a value has stayed the same. It must be asked often: a long gap is taken for a suspended job."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds, self._asked = 0.0, time.monotonic()

    def seconds(self, value: object) -> float:
        now = time.monotonic()
        self._seconds = self._seconds + min(now - self._asked, _LONGEST_TICK) if value == self._value else 0.0
        self._value, self._asked = value, now
        return self._seconds
