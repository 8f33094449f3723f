"""Refuses invalid and costly grammars before they reach the workers, by compiling them in a sandbox."""

from __future__ import annotations

import functools
import re
import subprocess
import sys
from pathlib import Path

from mtnlg.errors import MtnlgError

_SANDBOX = [sys.executable, "-P", str(Path(__file__).with_name("grammar_sandbox.py"))]
_NOISE = re.compile(
    r"^\s*(\d+ +\|.*|\^+|<non-verbose/>)$|^at \d+\(\d+\): |failed to compile JSON schema: ", re.MULTILINE
)
_REWORDINGS = {
    "NoExtensionBias": "no reply can satisfy it",
    "Enable 'coerce_one_of' option to approximate oneOf with": "Use",
}


@functools.lru_cache(256)
def grammar_error(grammar: str) -> str:
    sandbox = subprocess.run(_SANDBOX, input=grammar.encode(), capture_output=True, check=False)
    if sandbox.returncode < 0:
        return "it is too deep or too large to compile"
    if sandbox.returncode:
        cause = sandbox.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MtnlgError(f"Schemas cannot be checked ({cause}). Install llguidance again.")
    error = " ".join(_NOISE.sub("", sandbox.stdout.decode(errors="replace")).split())
    for words, rewording in _REWORDINGS.items():
        error = error.replace(words, rewording)
    return error if len(error) <= 300 else f"{error[:100]} ... {error[-150:]}"
