"""Keeps unsound and costly grammars from the workers."""

from __future__ import annotations

import functools
import re
import subprocess
import sys
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg_serve.errors import BadRequest

_TRIAL = [sys.executable, "-P", str(Path(__file__).with_name("grammar_sandbox.py"))]
_NOISE = re.compile(
    r"^\s*(\d+ +\|.*|\^+|<non-verbose/>)$|^at \d+\(\d+\): |failed to compile JSON schema: ", re.MULTILINE
)
_PLAINER = {
    "NoExtensionBias": "no reply can satisfy it",
    "Enable 'coerce_one_of' option to approximate oneOf with": "Use",
}


def check_grammar(grammar: str, field: str) -> None:
    if fault := _fault(grammar):
        raise BadRequest(f"{field}: the schema cannot be enforced ({fault}). Correct or simplify it.", field)


@functools.lru_cache(256)
def _fault(grammar: str) -> str:
    trial = subprocess.run(_TRIAL, input=grammar.encode(), capture_output=True, check=False)
    if trial.returncode < 0:
        return "it is too deep or too large to compile"
    if trial.returncode:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MtnlgError(f"Schemas cannot be checked ({cause}). Install llguidance again.")
    fault = " ".join(_NOISE.sub("", trial.stdout.decode(errors="replace")).split())
    for words, plainer in _PLAINER.items():
        fault = fault.replace(words, plainer)
    return fault if len(fault) <= 300 else f"{fault[:100]} ... {fault[-150:]}"
