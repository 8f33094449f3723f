"""Reads mtnlg-plan's MODEL_OR_RECIPE and `key=value` arguments."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.parallel.sharding import parameter_count
from mtnlg.presets import PRESETS
from mtnlg.utils.files import user_path
from mtnlg_train.config.recipe import RawRecipe, Recipe
from mtnlg_train.config.recipe_file import find_recipe, read_recipe, with_overrides
from mtnlg_train.job import outline
from mtnlg_train.planner.hardware import Gpu

_TOKENS_PER_PARAMETER = 20  # Chinchilla's rule (arXiv 2203.15556).
_DEFAULT_BATCH = 512
_LONGEST_DEFAULT_CONTEXT = 8192  # Models with longer ones are trained at about this, and extended at the end.
_MAX_LAYERS, _MAX_RANKS = 2000, 1_000_000


@dataclass(frozen=True)
class Request:
    name: str
    recipe: Recipe
    config: ModelConfig
    is_recipe: bool
    fixed: frozenset[str]  # The keys on the command line, which the search leaves alone.
    assumed: tuple[str, ...]  # For a bare model, the keys that we chose.


def read_request(name: str, overrides: Sequence[str], gpu: Gpu | None, ranks: int) -> Request:
    """A shipped recipe comes before the preset of the same name."""
    if ranks > _MAX_RANKS:
        raise MtnlgError(f"--gpus {ranks} is more than the {_MAX_RANKS:,} that can be planned.")
    path, assumed = _recipe_path(name), {}
    precision = "fp32" if gpu is None else "bf16" if gpu.bf16 else "fp16"  # As the trainer would choose.
    if path:
        raw = read_recipe(path, overrides)
        raw.given.setdefault("precision", precision)
    else:
        raw = with_overrides(Path(name), {"model": name}, overrides)
        defaults = {"precision": precision, "batch": ranks * math.ceil(_DEFAULT_BATCH / ranks)}
        shape = {key: value for key, value in raw.given.items() if key in ("model", "tokenizer")}
        _, config = _outline_of_model(RawRecipe(raw.path, shape | {"steps": 1}))
        if config.context > _LONGEST_DEFAULT_CONTEXT:
            defaults["context"] = _LONGEST_DEFAULT_CONTEXT
        if not raw.given.keys() & {"steps", "tokens"}:
            defaults["tokens"] = int(float(f"{_TOKENS_PER_PARAMETER * parameter_count(_bounded(config)):.2g}"))
        assumed = {key: value for key, value in defaults.items() if key not in raw.given}
        raw.given |= assumed
    recipe, config = outline(raw) if path else _outline_of_model(raw)
    if gpu and recipe.precision == "bf16" and not gpu.bf16:
        raise MtnlgError(f"A {gpu.name} has no bf16 arithmetic. Add precision=fp16.")
    if gpu and not gpu.peak(recipe.precision):
        raise MtnlgError("For precision fp32, add fp32_tflops=... to the description in --gpu, or use precision=bf16.")
    keys = (override.partition("=")[0] for override in overrides)
    fixed = frozenset(key for key in keys if getattr(recipe, key, 0) is not None)
    return Request(name, recipe, _bounded(config), path is not None, fixed, tuple(assumed))


def _outline_of_model(raw: RawRecipe) -> tuple[Recipe, ModelConfig]:
    """Reports errors without the heading that names a recipe file."""
    try:
        return outline(raw)
    except MtnlgError as error:
        raise MtnlgError("\n".join(line.removeprefix("model: ") for line in raw.errors) or str(error)) from error


def _bounded(config: ModelConfig) -> ModelConfig:
    if config.layers > _MAX_LAYERS:
        raise MtnlgError(f"model.layers: {config.layers:,} is more than the {_MAX_LAYERS:,} that can be planned.")
    return config


def _recipe_path(name: str) -> Path | None:
    """None for a model."""
    try:
        return find_recipe(name)
    except MtnlgError:
        path = user_path(name)
        if name in PRESETS or path.is_dir():
            return None
        if path.suffix in (".yaml", ".yml"):
            raise
        if "/" not in name and (near := difflib.get_close_matches(name, PRESETS, n=1, cutoff=0.75)):
            raise MtnlgError(
                f"'{name}' is no recipe, preset or folder. Did you mean '{near[0]}'? Name a hub model as OWNER/NAME."
            ) from None
        return None
