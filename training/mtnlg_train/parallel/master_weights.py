"""fp32 master weights in two bytes each, beside the bf16 weights that hold their other two."""

from __future__ import annotations

import torch


class SplitMaster:
    """Reads and writes runs of a flat fp32 tensor, bit for bit. A write also sets `working`, rounded to nearest.

    A bf16 is the upper half of an fp32, so the difference of their bits fits 16 more. Ties round away from zero.
    """

    def __init__(self, working: torch.Tensor) -> None:
        self._working, self.device = working, working.device
        self._remainders = torch.zeros_like(working, dtype=torch.int16)

    def __len__(self) -> int:
        return len(self._working)

    def __getitem__(self, run: slice) -> torch.Tensor:
        bits = self._working[run].view(torch.int16).int()
        return bits.bitwise_left_shift_(16).add_(self._remainders[run]).view(torch.float32)

    def __setitem__(self, run: slice, values: torch.Tensor) -> None:
        bits = values.to(self.device).view(torch.int32)
        self._remainders[run] = bits  # Keeps the low 16, as a signed number.
        self._working[run].view(torch.int16).copy_((bits + 0x8000).bitwise_right_shift_(16))


FlatState = torch.Tensor | SplitMaster  # What a run of either reads as may be a copy: assign to change it.
