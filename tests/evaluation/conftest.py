import contextlib
import json
import signal
from types import SimpleNamespace

import pytest

from evaluation.sets import write_sets
from mtnlg_eval.cli import main
from support import tiny
from support.servers import Server

CONTEXT = 176  # Some items fit, and some lose their start.


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """A tiny model, the publishers' files and the hub's stand-in."""
    path = tmp_path_factory.mktemp("evaluation")
    network = tiny.save_hf_model(path / "model", n_positions=CONTEXT)
    write_sets(path / "data", path / "hub")
    return SimpleNamespace(path=path, model=str(path / "model"), data=path / "data", network=network, context=CONTEXT)


@pytest.fixture(autouse=True)
def offline(workspace, monkeypatch):
    """`datasets` takes a folder named like a hub data set in its place, and may ask nothing of the real hub."""
    import datasets

    monkeypatch.chdir(workspace.path / "hub")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", workspace.path / "datasets")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace.path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def model(workspace):
    from mtnlg_eval.model import MtnlgLM

    with contextlib.closing(MtnlgLM(workspace.model, threads=1)) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def peer(workspace):
    from lm_eval.models.huggingface import HFLM

    return HFLM(workspace.model, dtype="float32", device="cpu", batch_size=4)


@pytest.fixture(scope="module")
def server(workspace):
    with Server(workspace.model, "--tp", 2) as started:
        yield started


@pytest.fixture
def command(capsys):
    """Runs mtnlg-eval in this process."""

    def run(*arguments, status=0):
        handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGHUP)}
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        for number, handler in handlers.items():
            signal.signal(number, handler)
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output

    return run


@pytest.fixture
def score(command, tmp_path):
    def run(*arguments):
        command(*arguments, "--out", tmp_path / "results.json")
        return json.loads((tmp_path / "results.json").read_text())

    return run
