"""One browser and a few servers for all of the page's tests."""

import pytest
from safetensors.torch import load_file, save_file

from support import tiny
from support.berts import Bert, save_roberta, save_tagger
from support.browser import SCREENS, Page, start_chromium
from support.page_models import save_scripted_model
from support.servers import Server


@pytest.fixture(scope="package")
def browser():
    with start_chromium() as driver:
        yield driver


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="package")
def site(browser, model):
    with Server(model, "--threads", 1) as running:
        yield running
        assert not running.complaints()


@pytest.fixture(scope="package")
def thinker(browser, tmp_path_factory):
    with Server(save_scripted_model(tmp_path_factory.mktemp("thinker"), thinks=True), "--threads", 1) as running:
        yield running


@pytest.fixture(scope="package")
def reader(browser, tmp_path_factory):
    """An encoder with every head."""
    with Server(Bert(tmp_path_factory.mktemp("bert")).folder, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="package")
def ranker(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cross-encoder")
    tiny.save_hf_bert(folder, "ForSequenceClassification", num_labels=1)
    with Server(folder, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="package")
def tagger(browser, tmp_path_factory):
    """A RoBERTa that finds entities and fills masks."""
    folder = tmp_path_factory.mktemp("tagger")
    save_roberta(folder, "ForMaskedLM")
    masked_lm = load_file(folder / "model.safetensors")
    save_tagger(folder, "roberta", ["O", "B-<b>", "I-<b>"])
    save_file(masked_lm | load_file(folder / "model.safetensors"), folder / "model.safetensors")
    with Server(folder, "--threads", 1) as running:
        yield running


@pytest.fixture(params=SCREENS)
def screen(request):
    return request.param


@pytest.fixture
def visit(browser):
    """Opens a server's page. At the end, no text has become markup and no script has failed."""
    pages = []

    def visit(server, screen="desktop"):
        pages.append(Page(browser, server.url, screen))
        return pages[-1]

    yield visit
    for page in pages[-1:]:
        assert not page.all("main img, main b")
        assert [line for line in page.console() if "Failed to load resource" not in line] == []
