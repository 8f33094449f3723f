"""Every rank gets the same commands, at its own time. Before each step, the ranks agree on how many to apply."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from mtnlg.parallel.groups import DistributedGroup, TensorGroup
from mtnlg_serve.engine.sampling.sharded_logits import gather

if TYPE_CHECKING:
    from mtnlg_serve.backends.pipeline_p2p import Pipe


def agree_on_commands(commands: int, group: TensorGroup, pipe: Pipe | None = None) -> int:
    """Given how many commands this rank has waiting, how many all ranks apply before the next step."""
    return through_stages(lambda: int(min(gather(group, [[commands]])[0])[0]), pipe)


def through_stages(agree: Callable[[], int], pipe: Pipe | None) -> int:
    """The first stage agrees, and tells the others."""
    agreed = pipe.receive_count() if pipe and pipe.stage else agree()
    if pipe and pipe.stage < pipe.stages - 1:
        pipe.send_count(agreed)
    return agreed


class EarlyAgreement:
    """gloo is slow beside a GPU's step. So its exchange runs during one step, for the commands to apply after it."""

    def __init__(self, group: TensorGroup) -> None:
        self._group = group
        self._started: Callable[[], torch.Tensor] | None = None

    def agree(self, commands: int, early: bool) -> int:
        """All ranks must give the same `early`. Without it, this waits for the others' counts of now."""
        started, self._started = self._started, None
        agreed = int(started().min()) if started else 0
        if not (early and isinstance(self._group, DistributedGroup)):
            return agree_on_commands(commands, self._group)
        counts = torch.zeros(self._group.size, dtype=torch.int64)
        counts[self._group.rank] = commands - agreed
        self._started = self._group.start_reduce(counts, scatter=False)
        return agreed
