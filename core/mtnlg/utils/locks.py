"""Locks between processes, on this host or on others that share the file system.

A file lock ends with its owner, but some shared file systems have none, or keep them to each host. So the owner also
keeps rewriting a lease. No clocks are compared: a lease that changes is in use, and one that stays the same expires.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg.utils.os_errors import naming

SECONDS_TO_EXPIRE = 20.0
_SECONDS_BETWEEN_RENEWALS = 0.5
_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_BEFORE_NOTICE = 2.0
_LEASE_BYTES = 512  # Rewritten in place, which works on a full disk.


class Lease(NamedTuple):
    owner: str
    host: str
    pid: int
    kernel: str
    renewals: int | None  # None once it has been released.

    @classmethod
    def new(cls, owner: str = "") -> Lease:
        return cls(owner or os.urandom(8).hex(), socket.gethostname(), os.getpid(), _boot_id(), 0)

    @property
    def is_local(self) -> bool:
        """If the owner ran under this same kernel, a file lock alone tells whether it is alive."""
        return self.kernel == _boot_id()


@contextmanager
def locked(target: Path, busy: str | None = None, on_wait: Callable[[], object] | None = None) -> Iterator[Lock]:
    """Be the only writer of `target`, which need not exist. Its folder is made if need be.

    If another process is writing it, raise an MtnlgError with the message `busy`, or without one, wait. `on_wait` is
    called once a wait has lasted two seconds. Meanwhile, .NAME.lock and .NAME.lease lie beside `target`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = Lock(target.with_name(f".{target.name}.lock"), target.with_name(f".{target.name}.lease"), Lease.new())
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.held(busy, on_wait))
        except OSError as error:
            error.filename = str(target)  # The name that the user knows.
            raise
        with naming(target):
            yield lock


class Lock(NamedTuple):
    file: Path
    lease_file: Path
    lease: Lease
    # The files stay afterwards, and children that outlive the owner for a moment, with its file lock, are waited for.
    permanent: bool = False

    @contextmanager
    def held(self, busy: str | None, on_wait: Callable[[], object] | None) -> Iterator[None]:
        with self._acquire(busy, on_wait):
            try:
                with renewed(self.lease_file, self.lease):
                    yield
            finally:
                with suppress(OSError):  # The lease then expires.
                    self._release()

    def is_lost(self) -> bool:
        """An owner that was suspended or cut off for long may have been replaced."""
        return _is_replaced(self.lease_file, self.lease)

    def _acquire(self, busy: str | None, on_wait: Callable[[], object] | None) -> IO[bytes]:
        last, polls, unchanged_polls = None, 0, 0
        while True:
            with ExitStack() as stack:
                file = stack.enter_context(self.file.open("ab"))
                has_lock, found = try_lock(file), read_lease(self.lease_file)
                unchanged_polls = unchanged_polls + 1 if found == last else 0
                expired = unchanged_polls * _SECONDS_BETWEEN_POLLS >= SECONDS_TO_EXPIRE
                if found is None or found.renewals is None:
                    is_free, is_alive = True, False
                else:
                    is_free, is_alive = expired or bool(has_lock and found.is_local), polls > 0 and found != last
                if has_lock is not False and is_free and self._take_over(found, file):
                    stack.pop_all()
                    return file
            if busy and (is_alive or (has_lock is False and (expired or not self.permanent))):
                raise MtnlgError(busy)
            if on_wait and polls == round(_SECONDS_BEFORE_NOTICE / _SECONDS_BETWEEN_POLLS):
                on_wait()
            last, polls = found, polls + 1
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def _take_over(self, found: Lease | None, file: IO[bytes]) -> bool:
        """Write our lease, unless another process was quicker, or the last owner has removed `file`."""
        with self._changing_owner(), suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), self.file.stat()) and read_lease(self.lease_file) == found:
                try:
                    write_lease(self.lease_file, self.lease)
                except OSError:
                    self._remove_files()
                    raise
                return True
        return False

    def _release(self) -> None:
        with self._changing_owner():
            if self.is_lost():
                return
            if self.permanent:
                write_lease(self.lease_file, self.lease._replace(renewals=None))
            self._remove_files()

    def _remove_files(self) -> None:
        if not self.permanent:
            self.lease_file.unlink(missing_ok=True)
            self.file.unlink(missing_ok=True)

    @contextmanager
    def _changing_owner(self) -> Iterator[None]:
        """One process at a time, on any host: creating a file is atomic even where there are no file locks."""
        guard = Path(f"{self.lease_file}.guard")
        try:
            for _ in range(round(SECONDS_TO_EXPIRE / _SECONDS_BETWEEN_POLLS)):  # Beyond that, its maker was killed.
                try:
                    guard.touch(exist_ok=False)
                    break
                except FileExistsError:
                    time.sleep(_SECONDS_BETWEEN_POLLS)
                except OSError as error:
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # The next owner may be about to free space.
                        raise
                    break
            yield
        finally:
            with suppress(OSError):
                guard.unlink()


@contextmanager
def renewed(path: Path, lease: Lease) -> Iterator[None]:
    """Keep rewriting a lease, for as long as no other has replaced it."""
    leaving = threading.Event()

    def renew() -> None:
        count = 0
        while not leaving.wait(_SECONDS_BETWEEN_RENEWALS):
            count += 1
            with suppress(OSError):  # The owner meets it too, and reports it.
                if not _is_replaced(path, lease):
                    write_lease(path, lease._replace(renewals=count))

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        leaving.set()
        renewer.join(SECONDS_TO_EXPIRE)


def try_lock(file: IO[bytes], shared: bool = False) -> bool | None:
    """None where the file system has no locks. A shared lock is waited for."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def read_lease(path: Path) -> Lease | None:
    try:
        return Lease(**json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    except OSError as error:
        if error.errno != errno.ESTALE:  # NFS says so of a file that another host has just removed.
            raise
        return None


def write_lease(path: Path, lease: Lease) -> None:
    """Opened anew each time, because NFS shows a write to other hosts only once the file is closed."""
    with naming(path), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(json.dumps(lease._asdict()).encode().ljust(_LEASE_BYTES))


def _is_replaced(path: Path, lease: Lease) -> bool:
    return (found := read_lease(path)) is not None and found.owner != lease.owner


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
