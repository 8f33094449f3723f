"""One conversion, from checking its arguments to publishing its result."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from rich.filesize import decimal

from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import to_fields
from mtnlg.layout import Layout
from mtnlg.sharding import parameter_count
from mtnlg.source import find_model
from mtnlg_convert.destination import check_apart, check_space, claimed


def convert(
    model: str | Path,
    destination: str | Path,
    *,
    to: Literal["mtnlg", "hf"] = "mtnlg",
    tp: int | None = None,
    pp: int | None = None,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    weights_only: bool = False,
    overwrite: bool = False,
) -> str:
    """Write `model` to `destination`, and return a line that says what was written."""
    given = [flag for flag, value in {"--tp": tp, "--pp": pp, "--weights-only": weights_only}.items() if value]
    if to == "hf" and given:
        raise MtnlgError(f"--to hf always writes whole tensors and no optimizer state. Drop {' and '.join(given)}.")
    layout = Layout(1 if tp is None else tp, 1 if pp is None else pp)
    source = find_model(model)
    layout.check(source.config)
    fields = to_fields(source.config) if to == "hf" else None
    folder = Path(destination).expanduser().resolve()
    check_apart(folder, source.folder)

    with claimed(folder, overwrite):
        # These import torch, which none of the errors above should wait for.
        from mtnlg_convert.streams import Streams
        from mtnlg_convert.writers import write_checkpoint, write_huggingface

        streams = Streams(source.weights(), dtype, weights_only or to == "hf")
        tokenizer = source.tokenizer()
        check_space(folder, streams.size)
        with streams.progress:
            if fields is None:
                write_checkpoint(folder, streams, layout, tokenizer)
            else:
                write_huggingface(folder, streams, fields, tokenizer)

    facts = [
        "Hugging Face format" if to == "hf" else f"tp={layout.tp} pp={layout.pp}",
        f"{parameter_count(source.config):,} parameters",
        decimal(streams.size),
        "with optimizer state" if len(streams.states) > 1 else "weights only",
        *([] if tokenizer else ["no tokenizer (the source has none)"]),
    ]
    return f"Wrote {folder} from {source.folder}: {', '.join(facts)}"
