"""Two hosts on one machine: network namespaces of our own, joined by a veth pair and by nothing else."""

import ctypes
import os
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

INTERFACE = "veth0"  # In both namespaces.
_CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    program = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if program is None:
        pytest.skip("network namespaces need `ip`, from iproute2")
    return [program, *arguments]


def _run_ip(*arguments):
    return subprocess.run(_ip(*arguments), check=True, capture_output=True, text=True).stdout


def _enter(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


class Host(NamedTuple):
    namespace: str
    address: str

    def command(self, *arguments):
        """A command line that runs on this host, as the very process that Popen starts."""
        return _ip("netns", "exec", self.namespace, *map(str, arguments))

    @contextmanager
    def entered(self):
        """Sockets that this thread opens meanwhile are on this host, and stay there."""
        with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", self.namespace).open() as there:
            _enter(there)
            try:
                yield
            finally:
                _enter(home)

    def processes(self):
        """The ids of the processes on this host."""
        listed = map(int, _run_ip("netns", "pids", self.namespace).split())  # Within `entered`, `ip` lists itself.
        return [pid for pid in listed if pid != os.getpid() and Path(f"/proc/{pid}").exists()]

    def _remove(self):
        for pid in self.processes():  # Only the test can have put them there.
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        _run_ip("netns", "delete", self.namespace)


class Hosts(NamedTuple):
    first: Host
    second: Host

    def cut(self):
        """As a pulled cable: no packet crosses, and no connection is closed."""
        _run_ip("-n", self.second.namespace, "link", "set", INTERFACE, "down")

    def mend(self):
        _run_ip("-n", self.second.namespace, "link", "set", INTERFACE, "up")


@contextmanager
def two_hosts():
    """Yields `Hosts`, or skips the test. Every port is free there. Whatever still runs there at the end is killed."""
    name = f"mtnlg-{uuid.uuid4().hex[:12]}"
    first, second = hosts = Hosts(Host(f"{name}-1", "192.0.2.1"), Host(f"{name}-2", "192.0.2.2"))
    with ExitStack() as cleanup:
        try:
            for host in hosts:
                _run_ip("netns", "add", host.namespace)
                cleanup.callback(host._remove)
            peer = ("peer", "name", INTERFACE, "netns", second.namespace)
            _run_ip("-n", first.namespace, "link", "add", INTERFACE, "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        for host in hosts:
            _run_ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                _run_ip("-n", host.namespace, "link", "set", interface, "up")
        yield hosts
