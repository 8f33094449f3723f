"""On a desktop and on a phone: what a run shows is in view, true, and in the page's own words."""

import contextlib
import re

import psutil
import pytest
from selenium.webdriver import Keys

from support.page_models import SOLUTION
from support.servers import wait_until

pytestmark = pytest.mark.slow
API_WORDS = re.compile(r"\w_\w|\bshould\b|\bnumber \d|^\w+(\.\d+)?:|truncate|--")
ENDLESS = {"temperature": 0, "max_tokens": 150_000}
LONG = "a name is bound. " * 60  # More than the encoders read.


@pytest.fixture
def page(visit, site, screen):
    return visit(site, screen)


@contextlib.contextmanager
def paused(server):
    """Requests wait, as for a slow model."""
    processes = [psutil.Process(server.process.pid), *server.workers()]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in reversed(processes):
            process.resume()


def open_each_tab(page):
    for tab in [each.get_attribute("aria-controls") for each in page.all("[role=tab]:not([hidden])")]:
        page.open(tab)
        yield tab


def assert_refused(page, words, **values):
    """Runs with `values`, and then puts back those from before."""
    before = {name: page.value(name) for name in values}
    page.run(**values)
    assert words in page.error() and not API_WORDS.search(page.error()), page.tab
    assert page.is_in_view(f"#{page.tab} .error") and page.is_in_view(f"#{page.tab} [aria-invalid=true]"), page.tab
    assert not page.figures()
    page.fill(**before)


def test_every_example_runs_on_a_double_click_and_ends_in_view(visit, site, reader, screen):
    for server in (site, reader):
        page = visit(server, screen)
        for tab in open_each_tab(page):
            if tab == "chat":
                page.fill(max_tokens=20)
            with paused(server):
                page.double_click("run")
                assert page.all(".busy") and page.is_in_view(f"#{tab} [name=halt]"), tab
            page.wait()
            assert page.error() == "" and page.figures().get("ending") != "Stopped", tab
            assert page.all(f"#{tab} .result > *") and page.is_in_view(f"#{tab} .output"), tab
            assert page.driver.execute_script("return getSelection().toString()") == "", tab
            assert page.driver.execute_script("return document.documentElement.scrollWidth") <= page.width, tab


@pytest.mark.parametrize("tab", ["complete", "chat"])
def test_a_long_reply_stays_in_view_until_its_reader_scrolls_away(page, site, tab):
    def scrolled(script="return arguments[0].scrollTop"):
        return page.driver.execute_script(script, page.one(f"#{tab} .result"))

    page.open(tab)
    page.start(**ENDLESS)
    wait_until(lambda: scrolled() > 200)
    with paused(site):
        assert page.is_in_view(f"#{tab} .written") and page.is_in_view(f"#{tab} [name=halt]")
        scrolled("arguments[0].scrollTop = 0")
        seen = page.figures()["tokens"]
    wait_until(lambda: page.figures()["tokens"] != seen)
    with paused(site):
        page.double_click("halt")
        page.wait()
    assert (scrolled(), page.figures()["ending"], page.error()) == (0, "Stopped", "")


def test_a_message_that_got_no_reply_is_not_lost(page, site):
    page.open("chat")
    with paused(site):
        page.start(message="First", max_tokens=5)
        page.field("message").send_keys("and more", Keys.ESCAPE)
        page.wait()
    assert (page.value("message"), page.texts(".message")) == ("First\nand more", [])
    page.run(max_tokens=300_000)
    assert (page.value("message"), page.texts(".message")) == ("First\nand more", [])
    page.run(max_tokens=5)
    assert (page.value("message"), page.error(), page.text(".user")) == ("", "", "First\nand more")


def test_new_chat_leaves_nothing_of_the_old(page, site):
    page.open("chat")
    page.start(**ENDLESS)
    wait_until(lambda: page.figures() and page.text("#chat .written"))  # A first token may be half a character.
    with paused(site):
        page.field("clear").click()
        page.wait()
    assert (page.figures(), page.texts(".message"), page.value("message")) == ({}, [], "")
    page.run()
    assert page.error()
    page.field("clear").click()
    assert not page.error()


def test_the_mark_is_in_view_on_the_occurrence_that_answers(page, site):
    filler = "It rained all day.\n" * 30
    before = f"Ada baked the bread.\n{filler}"
    page.open("answer")
    page.field("extractive").click()
    page.run(context=f"{before}Ada mended the roof.\n{filler}", question="Who mended the roof?")
    assert page.is_in_view("mark") and page.is_in_view("#answer .headline")
    assert page.driver.execute_script("return arguments[0].previousSibling.data", page.one("mark")) == before

    with paused(site):  # Also if it arrives while another tab is open.
        page.start()
        page.open("choose")
    page.wait()
    page.open("answer")
    assert page.is_in_view("mark")


def test_a_solution_is_said_to_reach_the_answer_only_if_it_does(page):
    page.open("reason")
    page.run(choices="7\n12\n34", samples=2)
    assert (page.text("#reason .headline"), page.texts("#reason .steps li")) == ("12", [SOLUTION])
    assert "One solution that reached it" in page.texts("#reason h3")
    page.run(choices="7\n34")
    assert "One solution that reached it" not in page.texts("#reason h3")
    assert "No solution" in page.text("#reason .note")


def test_a_decoder_refuses_input_in_the_words_of_the_page(page):
    assert_refused(page, "“Token limit” must be a whole number, 1 or more.", max_tokens=0)
    assert_refused(page, "Lower “Token limit”", max_tokens=300_000)
    assert not page.text("#complete .result")
    assert_refused(page, "“Seed” must be a whole number", seed=1.5)
    page.open("chat")
    assert_refused(page, "“Message” is blank.", message=" \n")
    assert_refused(page, "press New chat", max_tokens=300_000)
    page.open("answer")
    assert_refused(page, "“Passage” is blank.", context=" ")
    assert_refused(page, "“Question” is too long: the server takes 100,000 characters.", question="a" * 100_001)
    page.open("choose")
    assert_refused(page, "“Choices” is blank.", choices="\n\n")
    assert_refused(page, "“Choices” is too long: the server takes 128 lines.", choices="a\n" * 129)
    page.open("reason")
    assert_refused(page, "“Choices”: two are the same", choices="a\na")
    page.open("summarize")
    assert_refused(page, "“Text” is blank.", text="\x1f")  # Only to the server.


def test_an_encoder_refuses_input_in_the_words_of_the_page(visit, reader, screen):
    page, too_long = visit(reader, screen), "does not fit in this model's context of 80 tokens. Shorten it."
    page.open("answer")
    assert_refused(page, f"“Question” {too_long}", question=LONG)
    page.open("classify")
    assert_refused(page, f"“Second text” {too_long}", second=LONG)
    page.open("fill-mask")
    assert_refused(page, f"“Text” {too_long}", text=f"{LONG} [MASK]")
    assert_refused(page, "“Text”: it has no [MASK].", text="a name")
    page.open("embeddings")
    assert_refused(page, "“Query” is blank.", query=" ")


def test_a_word_piece_joins_the_word_before_it(visit, reader, screen):
    words = ["🙂", "the", "a", "name", "block", "of", "is", "class", "value", "in", "if", "not"]
    text = " ".join(f"{word} [MASK]" for word in words)
    (result,) = reader.http.post("/v1/fill-mask", json={"texts": [text]}).json()["results"]
    tokens = [[each["token"] for each in mask["candidates"]] for mask in result["masks"]]
    assert {best.startswith("##") for best, *_ in tokens} == {True, False}
    page = visit(reader, screen)
    page.open("fill-mask")
    page.run(text=text)
    filled = " ".join(f"{word} {best}" for word, (best, *_) in zip(words, tokens, strict=True))
    assert page.text("#fill-mask .prose") == filled.replace(" ##", "")
    assert page.texts("#fill-mask .name") == [token.replace("##", "…") for row in tokens for token in row]
    assert page.is_in_view("mark")
