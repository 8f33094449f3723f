"""fp32 master weights stored as the bf16 working weights plus a 16-bit remainder each."""

from __future__ import annotations

import torch


class SplitMaster:
    """Reads and writes slices of a flat fp32 tensor, bit for bit. A write also sets `working`, rounded to nearest.

    A bf16 is the upper half of an fp32, so the difference of their bits fits 16 more. Ties round away from zero.
    """

    def __init__(self, working: torch.Tensor) -> None:
        self._working, self.device = working, working.device
        self._remainders = torch.zeros_like(working, dtype=torch.int16)

    def __len__(self) -> int:
        return len(self._working)

    def __getitem__(self, index: slice) -> torch.Tensor:
        bits = self._working[index].view(torch.int16).int()
        return bits.bitwise_left_shift_(16).add_(self._remainders[index]).view(torch.float32)

    def __setitem__(self, index: slice, values: torch.Tensor) -> None:
        bits = values.to(self.device).view(torch.int32)
        self._remainders[index] = bits  # Keeps the low 16, as a signed number.
        self._working[index].view(torch.int16).copy_((bits + 0x8000).bitwise_right_shift_(16))


FlatState = torch.Tensor | SplitMaster  # A slice of either may be a copy: assign to change it.
