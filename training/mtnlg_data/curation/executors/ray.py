"""Runs a phase on a Ray cluster: the user's, or a private one on this machine."""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from datatrove.executor import RayPipelineExecutor
from datatrove.executor.base import PipelineExecutor

from mtnlg.errors import MtnlgError
from mtnlg_data.curation.config import Config
from mtnlg_data.curation.executors.local import Runner
from mtnlg_data.curation.work import PhaseStep

_PRIVATE_STORE_BYTES = 100 << 20  # Documents pass through files, not through Ray's object store.


@contextmanager
def ray_runner(config: Config) -> Iterator[Runner]:
    address = config.ray.address or os.environ.get("RAY_ADDRESS")
    private = address in (None, "", "local")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if private:
        # Ray reads these on import. Without the first it finds its address by the route to a public DNS server,
        # and listens there; without the others, any user of this machine could have it run code.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    try:
        import ray
    except ModuleNotFoundError:
        raise MtnlgError("The Ray executor needs Ray. Install its extra: pip install '.[ray]'") from None

    try:
        if private:
            _start_private_cluster(config.workers)
        else:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise MtnlgError(f"Ray did not start at {address or 'this machine'}: {error}") from error

    def run(work: PhaseStep, logs: Path) -> None:
        tasks = min(len(work.items), config.workers or max(1, int(ray.cluster_resources().get("CPU", 0))))
        memory = 0 if private else config.ray.memory_gb
        _Executor([work], tasks, logging_dir=str(logs), skip_completed=False, mem_per_cpu_gb=memory).run()

    try:
        yield run
    finally:
        ray.shutdown()


def _start_private_cluster(cpus: int | None) -> None:
    import ray

    try:
        from ray._private.node import Node

        Node.start_api_server  # noqa: B018
    except (ImportError, AttributeError):
        raise MtnlgError(
            f"Ray {ray.__version__} cannot be kept from asking cloud metadata services, so it was not started. "
            "Install Ray 2.61, name your own cluster as ray.address, or pass --executor local."
        ) from None

    # Even with the dashboard and usage statistics off, the API server asks the cloud metadata addresses which
    # provider this is, and has no switch for that. Nothing here needs it. A TPU would be looked up there too.
    with mock.patch.object(Node, "start_api_server", lambda node, **_: setattr(node, "_webui_url", "")):
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=_PRIVATE_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
        )


class _Executor(RayPipelineExecutor):
    _run_for_rank = PipelineExecutor._run_for_rank  # Ray's version logs to one folder in /tmp, for all users and jobs.
