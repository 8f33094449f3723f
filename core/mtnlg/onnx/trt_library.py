"""`tensorrt` or `tensorrt_rtx`, behind one name. Importing this imports neither of them, nor torch."""

from __future__ import annotations

import importlib
from collections import deque
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

from mtnlg.errors import MtnlgError

RTX = "tensorrt_rtx"
INSTALL = "Install it with: pip install 'mtnlg[tensorrt]'"

_Result = TypeVar("_Result")


def installed_library() -> str | None:
    """Plain TensorRT comes first: only it builds for every data-centre GPU."""
    # A mere folder of that name on the path, such as a converted model, has no origin.
    return next((name for name in ("tensorrt", RTX) if (spec := find_spec(name)) and spec.origin), None)


class Library:
    """TensorRT reports a failure as None or False, and logs the reason. `check` raises an error with both."""

    def __init__(self, name: str) -> None:
        try:
            self.api: Any = importlib.import_module(name)
        except (ImportError, OSError) as error:
            raise MtnlgError(f"{name} cannot be loaded ({error}). Install it again.") from error
        self.name, self.version = name, str(self.api.__version__)
        self.messages: deque[str] = deque(maxlen=1000)
        base, messages = self.api.ILogger, self.messages

        class Logger(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.Severity.WARNING):
                    messages.append(message)

        self.logger = Logger()

    def check(self, result: _Result | None, action: str) -> _Result:
        if result is None or result is False:
            reason = " ".join("; ".join(list(self.messages)[-3:]).split()) or "it gave no reason"
            raise MtnlgError(f"{self.name} {self.version} could not {action}: {reason}")
        return result

    def gpu_label(self, device: Any) -> str:
        """What an engine for a torch device is tied to. RTX compiles its kernels only when it loads one."""
        import torch

        capability = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        return capability if self.name == RTX else f"{torch.cuda.get_device_name(device)} ({capability})"


@cache
def load_library(name: str) -> Library:
    """One for the process, because TensorRT keeps the first logger that it is given."""
    return Library(name)
