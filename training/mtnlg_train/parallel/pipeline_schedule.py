"""What each pipeline rank does in a step, in order: DeepSpeed's schedule, or torch's interleaved one.

Under both, any two ranks list their transfers in the same order, which is what NCCL needs.
"""

from __future__ import annotations

from collections import Counter
from enum import Enum
from functools import lru_cache
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any, NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg_train.parallel.zero import pipeline_instructions


class Kind(Enum):
    """The values are torch's names."""

    RECEIVE_INPUT = "RECV_F"
    FORWARD = "F"
    SEND_OUTPUT = "SEND_F"
    RECEIVE_GRADIENT = "RECV_B"
    BACKWARD = "B"
    SEND_GRADIENT = "SEND_B"


FORWARD_KINDS = {Kind.RECEIVE_INPUT, Kind.FORWARD, Kind.SEND_OUTPUT}
_TORCH_KINDS = {kind.value: kind for kind in Kind}
_DEEPSPEED_KINDS = {
    "RecvActivation": Kind.RECEIVE_INPUT,
    "ForwardPass": Kind.FORWARD,
    "SendActivation": Kind.SEND_OUTPUT,
    "RecvGrad": Kind.RECEIVE_GRADIENT,
    "BackwardPass": Kind.BACKWARD,
    "SendGrad": Kind.SEND_GRADIENT,
}


class Action(NamedTuple):
    kind: Kind
    chunk: int  # Among this rank's own.
    micro_batch: int


@lru_cache(maxsize=4)
def pipeline_order(pp: int, interleave: int, pp_rank: int, micro_batches: int) -> tuple[Action, ...]:
    actions = (
        _interleaved(pp, interleave, pp_rank, micro_batches) if interleave > 1 else _plain(pp, pp_rank, micro_batches)
    )
    counts = Counter(action.kind for action in actions)
    if not counts[Kind.FORWARD] == counts[Kind.BACKWARD] == interleave * micro_batches:
        library = "torch" if interleave > 1 else "deepspeed"
        raise MtnlgError(
            f"{library} {version(library)} gave an empty or incomplete pipeline schedule. "
            "Run `pip check`, and install a release that mtnlg supports."
        )
    return actions


def _plain(pp: int, pp_rank: int, micro_batches: int) -> tuple[Action, ...]:
    seen: Counter[Kind] = Counter()
    actions = []
    for name in pipeline_instructions(pp, pp_rank, micro_batches):
        if kind := _DEEPSPEED_KINDS.get(name):
            actions.append(Action(kind, 0, seen[kind]))
            seen[kind] += 1
    return tuple(actions)


def _interleaved(pp: int, interleave: int, pp_rank: int, micro_batches: int) -> tuple[Action, ...]:
    """torch wants whole rounds of `pp` micro-batches. An order stays valid when the extra ones are dropped."""
    from torch.distributed.pipelining import ScheduleInterleaved1F1B  # Slow to import.

    # Only the order is taken: torch's own stages keep a buffer for every micro-batch, and exchange pickles.
    stage: Any = SimpleNamespace(num_stages=pp * interleave, group_size=pp, group_rank=pp_rank)
    schedule = ScheduleInterleaved1F1B([stage] * interleave, -(-micro_batches // pp) * pp)
    return tuple(
        Action(_TORCH_KINDS[action.computation_type.value], action.stage_index // pp, action.microbatch_index)
        for action in schedule.pipeline_order_with_comms[pp_rank]
        if action.computation_type.value in _TORCH_KINDS
        and action.microbatch_index is not None
        and action.microbatch_index < micro_batches
    )
