"""Detects loss spikes, and records which batches each rollback skipped."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import read_json_object
from mtnlg.utils.validation import describe
from mtnlg_train.run.folder import RunFolder

SPIKES = "spikes.json"
LOSS_WINDOW = 20

_MIN_LOSSES = 5
_MAX_ROLLBACKS_TO_ONE_STEP = 3


def is_spike(loss: float, recent_losses: Sequence[float], threshold: float | None) -> bool:
    if threshold is None or len(recent_losses) < _MIN_LOSSES:
        return False
    return loss > statistics.median(recent_losses) + threshold


class Spike(BaseModel, extra="forbid", frozen=True):
    step: PositiveInt
    loss: float
    back_to: NonNegativeInt
    data: dict[str, Any]  # The data position for the step after `back_to`.


class Spikes(BaseModel, extra="forbid"):
    """Written before the rollback, so that a restart from that checkpoint or an earlier one skips the same batches."""

    version: Literal[1] = 1
    spikes: list[Spike] = []

    @classmethod
    def read(cls, run: RunFolder) -> Spikes:
        path = run.path / SPIKES
        try:
            return cls.model_validate(read_json_object(path)) if path.exists() else cls()
        except ValidationError as error:
            raise MtnlgError(
                f"{path} cannot be read ({describe(error, 1)}). Upgrade mtnlg, or remove it to skip no batches."
            ) from error

    def give_up_reason(self, step: int, loss: float, back_to: int) -> str | None:
        """None while another rollback is worth a try."""
        if sum(earlier.back_to == back_to for earlier in self.spikes) < _MAX_ROLLBACKS_TO_ONE_STEP:
            return None
        return (
            f"The loss spiked again, to {loss:.4f} at step {step}, after {_MAX_ROLLBACKS_TO_ONE_STEP} rollbacks "
            f"to step {back_to}, so the batches are not the cause. Lower lr, or raise spike_threshold."
        )

    def write(self, run: RunFolder) -> None:
        run.replace(SPIKES, self.model_dump_json() + "\n")

    def data_after(self, step: int) -> dict[str, Any] | None:
        return next((spike.data for spike in reversed(self.spikes) if spike.back_to == step), None)
