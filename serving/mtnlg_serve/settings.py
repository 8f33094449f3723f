"""How a model is to be served: what `LLM`'s arguments and the command's flags have in common."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from mtnlg.errors import MtnlgError
from mtnlg.validation import describe


class Settings(BaseModel):
    """None leaves a choice to the machine and the model."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    tp: PositiveInt = 1
    backend: Literal["cpu", "torch"] | None = None
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    quantize: Literal["int8", "int4"] | None = None
    threads: PositiveInt | None = None  # Over all ranks.
    kernels: str | None = None
    prefix_cache: bool = True
    speculate: bool | None = None
    draft_model: str | None = None
    cache_tokens: PositiveInt | None = None
    step_tokens: PositiveInt = 512
    max_sequences: PositiveInt = 256
    step_timeout: PositiveFloat = 120.0


def read_settings(**given: Any) -> Settings:
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise MtnlgError(f"{describe(error)}.") from None
    if settings.draft_model is not None and settings.speculate is False:
        raise MtnlgError("A draft model is used only for speculation, which is switched off. Drop one of the two.")
    return settings
