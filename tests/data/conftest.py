from pathlib import Path
from pydoc_data.topics import topics

import pytest

from mtnlg.tokenizer import Tokenizer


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
