import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def clients_bin():
    """The programs of the environment that has the libraries in requirements.txt."""
    if not (venv := os.environ.get("MTNLG_CLIENTS_VENV")):
        pytest.skip("`make test-clients` runs it")
    return Path(venv).absolute() / "bin"
