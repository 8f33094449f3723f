"""Two ways for a blocking caller to run an engine: in its own thread, or in worker processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg_serve.backends.base import RankInfo
from mtnlg_serve.engine.messages import EngineOutput, Ready, Request, join_in_call
from mtnlg_serve.executor.deployment import Deployment
from mtnlg_serve.executor.multi_host.connection import Peer
from mtnlg_serve.executor.worker_pool import WorkerPool


class InprocClient:
    def __init__(self, deployment: Deployment) -> None:
        from mtnlg_serve.executor.build_engine import load_engine

        self._engine, self.ready = load_engine(deployment, RankInfo(), RankInfo())
        self._tokenizer, self._vocab = deployment.source.tokenizer(), deployment.source.config.vocab

    def add(self, requests: Sequence[Request]) -> None:
        join_in_call(requests)
        if (tokenizer := self._tokenizer) and any(request.grammar for request in requests):
            self._engine.prepare_grammars(lambda: tokenizer, self._vocab)
        for request in requests:
            self._engine.add(request)

    def next_outputs(self) -> list[EngineOutput]:
        """Wait until an open request has output."""
        engine = self._engine
        while not (engine.has_urgent_output or engine.num_unreported):
            engine.step()
        if engine.idle:
            engine.audit()
        return engine.take_outputs()

    def cancel(self, request: int, choice: int) -> None:
        self._engine.cancel(request, choice)

    def abandon(self, requests: Sequence[Request]) -> None:
        """Clean up after a call that was interrupted at any point."""
        self._engine.reset()

    def close(self) -> None:
        del self._engine


class MultiprocClient:
    """The same interface as `InprocClient`."""

    def __init__(self, deployment: Deployment, peers: Sequence[Peer] = ()) -> None:
        self._pool = WorkerPool(deployment, peers)
        try:
            self.ready: Ready = self._next_event()
        except BaseException:
            self._pool.close()
            raise

    def add(self, requests: Sequence[Request]) -> None:
        self._pool.add(requests)

    def next_outputs(self) -> list[EngineOutput]:
        return self._next_event()

    def cancel(self, request: int, choice: int) -> None:
        self._pool.cancel([(request, choice)])

    def abandon(self, requests: Sequence[Request]) -> None:
        self._pool.cancel([(request.id, None) for request in requests])

    def close(self) -> None:
        self._pool.close()

    def _next_event(self) -> Any:
        """`Ready` comes first, and then only outputs."""
        if isinstance(event := self._pool.events.get(), MtnlgError):
            self._pool.events.put(event)  # For every later call too.
            raise event
        return event


EngineClient = InprocClient | MultiprocClient
