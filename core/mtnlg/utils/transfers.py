"""Copies from the host to a device."""

from __future__ import annotations

import numpy as np
import torch


def upload(values: torch.Tensor | np.ndarray, device: torch.device | str) -> torch.Tensor:
    """An async copy. torch reuses pinned memory only once its copy is done, so any number may be in flight."""
    tensor = torch.as_tensor(values)
    pinned = tensor.is_cpu and torch.device(device).type == "cuda"
    return (tensor.pin_memory() if pinned else tensor).to(device, non_blocking=True)
