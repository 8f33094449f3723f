"""Compares a recipe with the run that it would resume, and refuses it if they differ."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from mtnlg.errors import MtnlgError
from mtnlg_train.config.defaults import default_warmup
from mtnlg_train.config.encoder_tasks import task_of
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.config.recipe_file import read_recipe
from mtnlg_train.run.folder import RECIPE, Saved
from mtnlg_train.run.record import FIXED_KEYS, SETTINGS, RunRecord, SourceRecord

_WARMUP = ("warmup_steps", "warmup_tokens")
_FOLLOW_OTHERS = (*_WARMUP, "min_lr")  # By default.
_MAX_SHOWN = 20


class Difference(NamedTuple):
    key: str
    text: str
    fixed: bool = False  # Refused even with --allow-changes.
    effect: str = ""  # What happens if it is allowed.


def changed_value(key: str, old: Any, new: Any, fixed: bool) -> Difference:
    old, new = ("none" if x is None else x if isinstance(x, str) else json.dumps(x) for x in (old, new))
    return Difference(key, f"the run has {old}, and the recipe {new}", fixed)


def settings_of(recipe: Recipe) -> dict[str, Any]:
    settings = recipe.model_dump(mode="json", include=set(SETTINGS))
    return settings | {"validation_fraction": recipe.held_out}


def stored_record(saved: Saved) -> RunRecord:
    """A checkpoint of a version 1 run has no record, so one is made from its data position and the run's recipe."""
    if saved.state.record:
        return saved.state.record
    data, settings, paths = saved.state.data, {}, []
    defaulted: tuple[str, ...] = ()
    with suppress(MtnlgError, OSError, ValidationError):  # Without the recipe, fewer keys are compared.
        given = read_recipe(saved.run / RECIPE).given
        recipe = Recipe.model_validate({"steps": 1} | given)
        settings, paths = settings_of(recipe), [source.path for source in recipe.data]
        # The file does not say which values were defaults, nor how many steps its epochs were.
        if recipe.epochs or default_warmup(dict(recipe), tuning=False).items() <= given.items():
            defaulted = _WARMUP
    settings |= {key: data[key] for key in ("context", "seed", "isolate_documents") if key in data}
    settings["optimizer"], task = saved.state.optimizer, task_of(saved.source.config)
    if not task:
        settings["validation_fraction"] = data["validation_fraction"]
    if task or len(paths) != len(data["shares"]):
        paths = [", ".join(paths) or "a source"] * len(data["shares"])
    sources = (
        SourceRecord(path=path, identity=identity, weight=weight)
        for path, (identity, weight) in zip(paths, data["shares"].items(), strict=True)
    )
    settings |= {"special_tokens": [], "examples_per_sequence": None}
    return RunRecord(rules=1, settings=settings, defaulted=defaulted, sources=tuple(sources))


def stored_precision(saved: Saved) -> str | None:
    """That of the run's last launch, if its recipe is still there."""
    with suppress(MtnlgError, OSError):
        precision: str | None = read_recipe(saved.run / RECIPE).valid_values().get("precision")
        return precision
    return None


def defaulted_keys(given: Mapping[str, Any], settings: Mapping[str, Any], old: RunRecord) -> tuple[str, ...]:
    """A default stays one when it comes back in the run's own recipe, which spells all of them out."""
    return tuple(
        key
        for key in SETTINGS
        if given.get(key) is None or (key in old.defaulted and old.settings[key] == settings[key])
    )


def setting_differences(old: RunRecord, new: RunRecord, packed: bool) -> Iterator[Difference]:
    """`packed`: whether `isolate_documents` decides which examples share a sequence."""
    for key, value in new.settings.items():
        group = _WARMUP if key in _WARMUP else (key,)
        follows = key in _FOLLOW_OTHERS and all(k in old.defaulted and k in new.defaulted for k in group)
        if old.settings.get(key, value) != value and not follows:
            fixed = key in FIXED_KEYS or (packed and key == "isolate_documents")
            yield changed_value(key, old.settings[key], value, fixed)


def source_differences(old: Sequence[SourceRecord], new: Sequence[SourceRecord]) -> Iterator[Difference]:
    """Sources are matched by content, so one that has only moved is no difference."""
    before, kept = {source.identity: source for source in old}, {source.identity for source in new}
    gone = {source.path for source in old if source.identity not in kept}
    old_total, new_total = (sum(source.weight for source in sources) for sources in (old, new))
    carries_on = "It carries on from its place in the order"
    for source in new:
        path, known = source.path, before.get(source.identity)
        if known is None and path in gone:
            gone.remove(path)
            effect = "Its order starts afresh, so samples already seen come again, and this epoch may miss others"
            yield Difference("data", f"{path} has other content than the run was trained on", effect=effect)
        elif known is None:
            yield Difference("data", f"{path} is not in the run's data", effect="Its order starts at the beginning")
        elif known.digest and source.digest and known.digest != source.digest:
            yield Difference("data", f"{path} has other content than the run was trained on", effect=carries_on)
        elif kept == before.keys():  # Otherwise every share changes with the set.
            was, now = Fraction(known.weight, old_total), Fraction(source.weight, new_total)
            if was != now:
                text = f"{path} has a share of {100 * float(was):.6g}% in the run, and {100 * float(now):.6g}% here"
                yield Difference("data", text, effect=carries_on)
    for path in sorted(gone):
        yield Difference("data", f"the run has {path}, and the recipe does not", effect="No more of it is read")


def require_same_run(run: Path, differences: Sequence[Difference], allow_changes: bool) -> list[str]:
    """Raises, or returns a line for each allowed change."""
    fixed = list(dict.fromkeys(item.key for item in differences if item.fixed))
    if not fixed and (allow_changes or not differences):
        return [f"Changed {key}: {text}.{f' {effect}.' if effect else ''}" for key, text, _, effect in differences]
    lines = [f"  - {item.key}: {item.text}" for item in differences[:_MAX_SHOWN]]
    if len(differences) > _MAX_SHOWN:
        lines.append(f"  - and {len(differences) - _MAX_SHOWN:,} more")
    fix = "Start a new run with --out, or add --allow-changes to train this one on with the changes."
    if fixed:
        fix = (
            f"Start a new run with --out; to go on from these weights, add model={run}. "
            f"Even --allow-changes cannot change {', '.join(fixed)}."
        )
    raise MtnlgError("\n".join([f"{run} holds a run that differs from this recipe:", *lines, fix]))
