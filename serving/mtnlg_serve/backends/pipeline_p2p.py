"""Point-to-point messages between pipeline stages: hidden states, and plain data as JSON."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from typing import Any

import torch
import torch.distributed as dist

from mtnlg_serve.backends.base import RankInfo
from mtnlg_serve.backends.groups import join_stages

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Pipe:
    """Joins a rank to the same tensor rank of the other stages. Sending does not wait for the receiver."""

    def __init__(self, rank_info: RankInfo, device: torch.device, width: int) -> None:
        self.stage, self.stages = rank_info.stage, rank_info.stages
        self._ranks = range(rank_info.rank, rank_info.size * rank_info.stages, rank_info.size)
        self._device, self._width, self._device_group = device, width, join_stages(rank_info, device)
        self._sending: defaultdict[int, deque[tuple[dist.Work, torch.Tensor]]] = defaultdict(deque)
        self._has_sent_hidden = False
        self._incoming_dtype: torch.dtype | None = None
        self._connect()

    def _connect(self) -> None:
        """NCCL connects two ranks at their first message. That may fail, so it must not wait for the first request."""
        handshake = torch.zeros(1, device=self._device)
        if self.stage:
            dist.recv(handshake, self._ranks[self.stage - 1], self._device_group)
        if self.stage < self.stages - 1:
            dist.send(handshake, self._ranks[self.stage + 1], self._device_group)

    def send_count(self, count: int) -> None:
        self._send(torch.tensor([count]), self.stage + 1)

    def receive_count(self) -> int:
        return self._receive_number(self.stage - 1)

    def send_hidden(self, hidden: torch.Tensor) -> None:
        if not self._has_sent_hidden:
            self.send_count(_DTYPES.index(hidden.dtype))
            self._has_sent_hidden = True
        copy = hidden.to(self._device, memory_format=torch.contiguous_format, copy=True)  # The next step overwrites it.
        self._send(copy, self.stage + 1, self._device_group)

    def receive_hidden(self, tokens: int) -> torch.Tensor:
        self._incoming_dtype = self._incoming_dtype or _DTYPES[self.receive_count()]
        hidden = torch.empty(tokens, self._width, dtype=self._incoming_dtype, device=self._device)
        dist.recv(hidden, self._ranks[self.stage - 1], self._device_group)
        return hidden

    def send_back(self, data: Any) -> None:
        """From the last stage to all others."""
        text = torch.frombuffer(bytearray(json.dumps(data).encode()), dtype=torch.uint8)
        for stage in range(self.stage):
            self._send(torch.tensor([len(text)]), stage)
            self._send(text, stage)

    def receive_back(self) -> Any:
        text = torch.empty(self._receive_number(-1), dtype=torch.uint8)
        dist.recv(text, self._ranks[-1])
        return json.loads(text.numpy().tobytes())

    def _receive_number(self, stage: int) -> int:
        dist.recv(number := torch.empty(1, dtype=torch.long), self._ranks[stage])
        return int(number)

    def _send(self, tensor: torch.Tensor, stage: int, group: dist.ProcessGroup | None = None) -> None:
        sending, work = self._sending[stage], dist.isend(tensor, self._ranks[stage], group)
        assert work
        sending.append((work, tensor))
        # A batch takes three messages, and each stage has one batch, so this one has long been received.
        if len(sending) > 4 * self.stages:
            sending.popleft()[0].wait()
