"""The dynamic loss scale and the optimizer's step count, as a checkpoint stores them. Never imports torch."""

from __future__ import annotations

from pydantic import BaseModel, Field

_GROWTH_INTERVAL = 1000
_MAX_SCALE = 2.0**32


class LossScalerState(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    updates: int = Field(default=0, ge=0)  # Adam's own step count, which leaves out the skipped steps.
    loss_scale: float | None = Field(default=None, ge=1)  # Only in fp16.
    updates_at_scale: int = Field(default=0, ge=0)

    def after_update(self) -> LossScalerState:
        updates, scale, steady = self.updates + 1, self.loss_scale, self.updates_at_scale + 1
        if scale is None:
            return LossScalerState(updates=updates)
        if steady >= _GROWTH_INTERVAL:
            scale, steady = min(2 * scale, _MAX_SCALE), 0
        return LossScalerState(updates=updates, loss_scale=scale, updates_at_scale=steady)

    def after_skip(self) -> LossScalerState:
        return LossScalerState(updates=self.updates, loss_scale=self.loss_scale and max(1.0, self.loss_scale / 2))
