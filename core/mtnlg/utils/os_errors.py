"""Words the operating system's errors for users: the path, the cause and the fix."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FIXES = {
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some of your quota, or write to another disk.",
    errno.EFBIG: "Raise `ulimit -f`, or write to a disk that takes larger files.",
    errno.EROFS: "Write to another disk, or mount this one for writing.",
    errno.EACCES: "Change its permissions or its folder's, or use another path.",
    errno.EMFILE: "Raise `ulimit -n`.",
    errno.ENOMEM: "Free some memory, or raise `ulimit -v`.",
    errno.EIO: "Check the disk or the network mount.",
    errno.ESTALE: "Check the network mount, and that no other host replaces the file.",
    errno.ENAMETOOLONG: "Use a shorter name.",
} | dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP), "Check the path.")


def explain(error: Exception) -> str:
    """The message of any error, without "[Errno 28]"."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    path = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
    return f"{path}{error.strerror}. {_FIXES.get(error.errno or 0, '')}".rstrip()


@contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Give `path` to the error of a full disk, which `write`, `flush` and `fsync` raise without one."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            error.filename = str(path)
        raise
