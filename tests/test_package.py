"""What a wheel holds. `make test-install` goes on to install one and run it."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.tiny import ROOT

pytestmark = pytest.mark.slow
FOLDERS = ["core", "training", "convert", "serving", "evaluation"]


def test_a_wheel_built_with_no_compiler_holds_every_file_but_the_kernels(tmp_path):
    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
        )
    expected = {
        "/".join(path.relative_to(source).parts[1:])
        for path in source.rglob("*")
        if path.is_file() and path.suffix not in (".c", ".h")
    }
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, source]
    subprocess.run(command, env=os.environ | {"CC": "false"}, check=True)
    [wheel] = tmp_path.glob("*.whl")
    assert expected - set(zipfile.ZipFile(wheel).namelist()) == set()
