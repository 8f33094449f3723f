"""Builds a model without some of its matrices, for callers that pack, quantize or stream them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from mtnlg.config import ModelConfig
from mtnlg.model.linear import Linear, ModelContext
from mtnlg.model.transformer import Model
from mtnlg.parallel.layout import Stage


@dataclass(frozen=True, kw_only=True)
class _MetaContext(ModelContext):
    skip_weight: Callable[[str], bool]

    def parameter(self, name: str) -> nn.Parameter:
        return nn.Parameter(torch.empty(0, device="meta")) if self.skip_weight(name) else super().parameter(name)


def meta_model(
    model_ctx: ModelContext, stage: Stage, skip_weight: Callable[[str], bool]
) -> tuple[Model, dict[str, Linear]]:
    """An uninitialized model, and its weightless linear layers by weight name. Each of those needs its own `ops`."""
    model = Model(_MetaContext(**vars(model_ctx), skip_weight=skip_weight), stage)
    layers = {f"{layer.name}.weight": layer for layer in model.modules() if isinstance(layer, Linear)}
    weightless = {name: layer for name, layer in layers.items() if skip_weight(name)}
    for layer in weightless.values():
        layer.register_parameter("weight", None)
    return model, weightless


def without_tasks(config: ModelConfig) -> ModelConfig:
    """What a back end loads. It stops at an encoder's final states, and the engine runs the tasks' layers."""
    return config.model_copy(update={"tasks": (), "pooler": None, "labels": (), "multi_label": False})
