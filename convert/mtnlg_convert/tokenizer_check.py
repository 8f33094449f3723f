"""Checks that transformers would give an export's text the ids that its model was trained on."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import CONFIG, to_fields
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.text.tokenizer_files import read_with_transformers

_PROBE = "It's  1234.50, WE'LL see:\n\n\tcafe\u0301 (日本語) 🙂 "


def exported_config(config: ModelConfig, tokenizer: Tokenizer | None) -> ModelConfig:
    """`config`, or the same network as a model type under which AutoTokenizer leaves the tokenizer alone.

    A Llama with only a QKV bias is a `qwen2`, on which transformers imposes Qwen's word splitting. With an output
    bias of zeros too, it is a `llama`.
    """
    fields = to_fields(config)
    if tokenizer is None or _loads_equal(tokenizer, fields):
        return config
    if config.qkv_bias and not config.output_bias and config.window is None:
        config = config.model_copy(update={"output_bias": True})
    check_tokenizer(tokenizer, to_fields(config))
    return config


def check_tokenizer(tokenizer: Tokenizer, fields: dict[str, Any] | None = None) -> None:
    """`fields` are those of the export's config.json, if it has one."""
    if not _loads_equal(tokenizer, fields):
        kind = f" for a {fields['model_type']} model" if fields else ""
        raise MtnlgError(
            f"transformers would change this tokenizer{kind}, and give text other token ids than the model knows. "
            "Nothing was written. Keep the model in mtnlg's format."
        )


def _loads_equal(tokenizer: Tokenizer, fields: dict[str, Any] | None) -> bool:
    with tempfile.TemporaryDirectory(prefix="mtnlg-export-") as folder:
        tokenizer.save(folder)
        if fields:
            Path(folder, CONFIG).write_text(json.dumps(fields), encoding="utf-8")
        theirs = Tokenizer(*read_with_transformers(Path(folder)))
    # The fingerprint covers every text's own ids, and the probe those that are put around it.
    return theirs.fingerprint == tokenizer.fingerprint and theirs.encode(_PROBE, True) == tokenizer.encode(_PROBE, True)
