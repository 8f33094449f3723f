"""What `mtnlg-convert` starts from: any MODEL or a Megatron checkpoint, with its tokenizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.loader import RELEASE, find_model, megatron_step
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils.files import user_path

if TYPE_CHECKING:
    from mtnlg.weights.base import Weights


@dataclass(frozen=True)
class Origin:
    folder: Path
    config: ModelConfig
    tokenizer: Tokenizer | None
    weights: Callable[[], Weights]  # Calling it imports torch.
    notes: Sequence[str] = ()
    lacks_vocabulary: bool = False  # So `config.vocab` may include padding.


def find_origin(model: str | Path, tokenizer: str | Path | None) -> Origin:
    given = None if tokenizer is None else Tokenizer.load(tokenizer)
    if step := megatron_step(user_path(model)):
        origin = _megatron(step.resolve(), given)
    else:
        source = find_model(model)
        origin = Origin(source.folder, source.config, given or source.tokenizer(), source.weights)
    if given and given.vocab_size > origin.config.vocab:
        raise MtnlgError(
            f"{tokenizer} has {given.vocab_size:,} tokens, and the model only {origin.config.vocab:,}. "
            "Name the --tokenizer that it was trained with."
        )
    return origin


def _megatron(step: Path, given: Tokenizer | None) -> Origin:
    from mtnlg_convert.megatron.reader import MegatronWeights

    # An export of ours has its tokenizer beside the step. Megatron's own leave the folder without one.
    beside = (step.parent / "tokenizer.json").is_file() and step.name == RELEASE
    tokenizer = given or (Tokenizer.load(step.parent) if beside else None)
    weights = MegatronWeights(step, tokenizer)
    lacks_vocabulary = tokenizer is None and not weights.knows_vocabulary
    return Origin(step, weights.config, tokenizer, lambda: weights, weights.notes, lacks_vocabulary)
