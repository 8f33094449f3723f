"""The rendezvous of the hosts that torchrun has started, with no torch in this process.

The first host listens on a free port until all others have connected. They learn the port from torchrun's store.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from datetime import timedelta
from time import monotonic
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg.utils.host import die_with_parent, interface_of
from mtnlg_serve.executor.cpu_topology import HostInfo
from mtnlg_serve.executor.ipc import encode
from mtnlg_serve.executor.multi_host.connection import Peer, plain_address

_RENDEZVOUS_SECONDS = 300  # torchrun starts all hosts at once, but Python may be on a slow shared disk.
_HANDSHAKE_SECONDS = 5
_ENDPOINT_KEY = "mtnlg-serve/endpoint"


def is_spare() -> bool:
    """Whether torchrun started this process beside another, which starts all of the host's workers."""
    return _from_torchrun("LOCAL_RANK", 0) > 0


def check_processes(ranks_here: int) -> None:
    if (processes := _from_torchrun("LOCAL_WORLD_SIZE", 1)) not in (1, ranks_here):
        raise MtnlgError(
            f"torchrun started {processes} processes here, and --tp and --pp put {ranks_here} on each host. "
            "Use --nproc-per-node 1: the server starts its own workers."
        )


@contextlib.contextmanager
def join_hosts() -> Iterator[tuple[HostInfo, list[Peer]]]:
    """The first host's peers are all others, in order; theirs is the first. They are told of an error within."""
    host_info = HostInfo(_from_torchrun("GROUP_RANK", 0), _from_torchrun("GROUP_WORLD_SIZE", 1))
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    peers: list[Peer] = []
    error = None
    try:
        if host_info.hosts > 1:
            run = _connect_to_leader(host_info, peers) if host_info.host else _accept_peers(host_info, peers)
            host_info = host_info._replace(run=run, interface=_gloo_interface(peers[-1].connection))
        yield host_info, peers
    except BaseException as raised:
        error = raised
        raise
    finally:
        for peer in peers:
            peer.leave(error)


def _from_torchrun(variable: str, default: int) -> int:
    return int(os.environ[variable]) if "TORCHELASTIC_RUN_ID" in os.environ else default


def _accept_peers(host_info: HostInfo, peers: list[Peer]) -> str:
    run, deadline, both = secrets.token_hex(16), monotonic() + _RENDEZVOUS_SECONDS, socket.has_dualstack_ipv6()
    listener = socket.create_server(("", 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)
    with listener, _ask_store(json.dumps([listener.getsockname()[1], run])):
        while missing := sorted(set(range(1, host_info.hosts)) - {peer.host for peer in peers}):
            listener.settimeout(max(deadline - monotonic(), 0.001))
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise MtnlgError(
                    f"Host {missing[0]} has not connected to port {listener.getsockname()[1]} of this one in "
                    f"{_RENDEZVOUS_SECONDS} s. See its log, and check that no firewall stands between the hosts."
                ) from None
            connection.settimeout(_HANDSHAKE_SECONDS)
            if (handshake := _read_line(connection)) in [[run, host] for host in missing]:
                peers.append(Peer(handshake[1], connection))
            else:
                connection.close()
    peers.sort(key=lambda peer: peer.host)
    for peer in peers:
        peer.connection.sendall(encode(run))
    return run


def _connect_to_leader(host_info: HostInfo, peers: list[Peer]) -> str:
    deadline, address = monotonic() + _RENDEZVOUS_SECONDS, os.environ["MASTER_ADDR"]
    while monotonic() < deadline:  # After a restart, the store may still hold the last launch's endpoint.
        with _ask_store() as (port, run), contextlib.suppress(OSError):
            connection = socket.create_connection((address, port), _HANDSHAKE_SECONDS)
            connection.sendall(encode(run, host_info.host))
            connection.settimeout(_RENDEZVOUS_SECONDS)
            if _read_line(connection) == [run]:
                peers.append(Peer(0, connection))
                return str(run)
            connection.close()
    raise MtnlgError(
        f"Host 0 ({address}) could not be reached on port {port} in {_RENDEZVOUS_SECONDS} s. See its log, and check "
        "that no firewall stands between the hosts."
    )


def _read_line(connection: socket.socket) -> Any:
    # Unbuffered, as later lines are for the `Peer` to read.
    with contextlib.suppress(OSError, ValueError), connection.makefile("rb", buffering=0) as lines:
        return json.loads(lines.readline(100))


@contextlib.contextmanager
def _ask_store(*endpoint: str) -> Iterator[Any]:
    """Yields host 0's [port, run name], storing it first if given. A helper process does it, as that needs torch."""
    command, pipe = [sys.executable, "-P", "-m", "mtnlg_serve.executor.multi_host.rendezvous"], subprocess.PIPE
    quiet = {"TORCH_CPP_LOG_LEVEL": "FATAL"} | os.environ
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=quiet) as helper:
        assert helper.stdin and helper.stdout
        try:
            print(*endpoint, file=helper.stdin, flush=True)
            if not (answer := helper.stdout.readline()):
                where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
                raise MtnlgError(f"Host 0 has not published its port in torchrun's store at {where}. See its log.")
            yield json.loads(answer)
        finally:
            helper.kill()


def _run_store_helper() -> None:
    die_with_parent()
    from mtnlg_serve.backends.groups import torchrun_store

    endpoint = input()
    with contextlib.suppress(RuntimeError):
        store = torchrun_store(bool(endpoint), timedelta(seconds=_RENDEZVOUS_SECONDS))
        if endpoint:
            store.set(_ENDPOINT_KEY, endpoint)
        print(store.get(_ENDPOINT_KEY).decode(), flush=True)
        sys.stdin.read()  # This process may be the store's server.


def _gloo_interface(connection: socket.socket) -> str:
    """By default gloo uses the host's name, which often resolves to a loopback address."""
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return chosen
    address = plain_address(connection.getsockname())
    if found := interface_of(str(address)):
        return found
    raise MtnlgError(f"No network interface has the address {address}. Name one in GLOO_SOCKET_IFNAME.")


if __name__ == "__main__":
    _run_store_helper()
