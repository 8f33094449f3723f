"""Finds files in a local folder or on the Hugging Face hub."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from mtnlg.errors import MtnlgError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def looks_like_hub_name(name: str) -> bool:
    """Whether `name` could be `owner/model`. A name that starts with a local folder is a mistyped path instead."""
    return _HUB_NAME.fullmatch(name) is not None and not Path(name.split("/")[0]).exists()


def fetch(name: str, files: Sequence[str]) -> Path:
    """The folder that holds those of `files` that hub model `name` has. Cached files need no network.

    With HF_HUB_OFFLINE, a file that is not cached counts as absent.
    """
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    folder: Path | None = None
    for file in files:
        try:
            cached = try_to_load_from_cache(name, file)
            if not isinstance(cached, str) and (cached is not None or constants.HF_HUB_OFFLINE):
                continue  # The hub is known not to have it, or may not be asked.
            path = cached or hf_hub_download(name, file)
        except Exception as error:  # The hub client raises its own errors and those of its HTTP library.
            if _is_404(error):
                continue
            reason = str(error).strip().partition("\n")[0]
            raise MtnlgError(
                f"'{name}' is not a local folder, and the Hugging Face hub did not supply it ({reason}). "
                "Check the spelling, the network and, for a gated model, HF_TOKEN."
            ) from error
        folder = Path(path).parents[file.count("/")]
    if folder is None and constants.HF_HUB_OFFLINE:
        raise MtnlgError(
            f"'{name}' is not a local folder, the Hugging Face cache has none of its {', '.join(files)}, and "
            "HF_HUB_OFFLINE is set. Check the spelling, or unset that and run once with a network."
        )
    if folder is None:
        raise MtnlgError(
            f"'{name}' is not a local folder, and the Hugging Face hub has none of {', '.join(files)} by that name. "
            "Check the spelling."
        )
    return folder


def _is_404(error: BaseException) -> bool:
    # A mirror answers with a plain 404, which the client wraps in an error about the network.
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == 404 or (error.__cause__ is not None and _is_404(error.__cause__))
