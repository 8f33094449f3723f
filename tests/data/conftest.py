from pathlib import Path
from pydoc_data.topics import topics

import pytest

from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.cli import main


@pytest.fixture(scope="session")
def prose() -> str:
    return "\n".join(topics.values())[:100_000]


@pytest.fixture(scope="session")
def small_tokenizer(prose: str) -> Tokenizer:
    return Tokenizer.train_bpe([prose], 600)


@pytest.fixture
def real_data() -> Path:
    folder = Path(__file__).parents[2] / "../shared/data"
    if not folder.is_dir():
        pytest.skip("the public sample corpora are not beside this checkout")
    return folder


@pytest.fixture
def command(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]):
    """Runs `mtnlg-data` in a new working folder, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(arguments: str) -> tuple[object, str]:
        with pytest.raises(SystemExit) as exit_:
            main(arguments.split())
        return exit_.value.code, "".join(capsys.readouterr())

    return run
