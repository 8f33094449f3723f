"""Ranks get their commands at different times. The group here has the other rank's counts ready."""

import torch

from mtnlg.parallel.groups import DistributedGroup
from mtnlg_serve.engine.agreement import EarlyAgreement


class TwoRanks(DistributedGroup):
    rank, size = 0, 2

    def __init__(self):
        self.others, self.blocking = 0, 0

    def start_reduce(self, tensor, scatter):
        total = tensor + torch.tensor([0, self.others])
        return lambda: total

    def all_gather(self, tensor):
        self.blocking += 1
        return torch.stack([tensor, torch.tensor([self.others], dtype=torch.float64).view(torch.uint8)])


def test_a_busy_engine_applies_what_all_had_a_step_ago_and_never_waits_for_an_exchange_that_it_starts():
    group = TwoRanks()
    agreement, applied = EarlyAgreement(group), []
    # Each: the commands that this rank has waiting, and what the other has left after this step's.
    for mine, group.others in [(3, 2), (4, 5), (2, 3), (0, 3), (1, 3)]:
        applied.append(agreement.agree(mine, early=True))
    assert (applied, group.blocking) == ([0, 2, 2, 0, 0], 0)
    assert (agreement.agree(2, early=False), group.blocking) == (2, 1)
