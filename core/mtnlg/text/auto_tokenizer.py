"""Asks transformers' AutoTokenizer what a folder means. No other module imports transformers.

Run as a script, it hides torch, which would take several times as long to import as all the rest.
"""

from __future__ import annotations

import gc
import json
import os
import sys
from pathlib import Path
from typing import Any


def resolve(folder: Path) -> dict[str, Any]:
    """The text of the `tokenizers` pipeline and the settings that it does not hold, or else an `error`."""
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, mistral_format=False
        )
    except Exception as error:  # Bad files fail in any way.
        reason = str(error).strip().partition("\n")[0].replace(f"{folder}{os.sep}", "")
        return {"error": f"{type(error).__name__}: {reason[:300]}"}
    if (backend := getattr(loaded, "backend_tokenizer", None)) is None:
        return {"error": f"{type(loaded).__name__} is written in Python, and has no `tokenizers` pipeline"}
    if backend.get_vocab().keys() <= loaded.get_added_vocab().keys():  # It makes one up when it finds no file.
        return {"error": f"{type(loaded).__name__} finds no vocabulary in these files"}
    template = loaded.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in sorted(template.items())]
    return {"pipeline": backend.to_str(), "special_tokens": loaded.special_tokens_map, "chat_template": template}


if __name__ == "__main__":
    gc.disable()
    sys.modules.update(dict.fromkeys(["torch", "torchvision", "triton", "scipy", "sklearn", "trio"]))  # type: ignore[arg-type]
    Path(sys.argv[2]).write_text(json.dumps(resolve(Path(sys.argv[1]))), encoding="utf-8")
    os._exit(0)  # Freeing every module takes time.
