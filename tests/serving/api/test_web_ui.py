import json
import re

import pytest
import tokenizers
from selenium.common import JavascriptException
from selenium.webdriver import Keys

from support import tiny
from support.browser import Page, start_chromium
from support.servers import Server, wait_until

pytestmark = pytest.mark.slow
MARKUP = '<img src=x onerror="document.title=1"><b>&amp;</b>'
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
TABS = ["complete", "chat", "answer", "choose", "reason", "summarize"]
GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as driver:
        yield driver


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A chat model with a long context. Half of its tokens are markup."""
    folder = tmp_path_factory.mktemp("markup")
    tiny.save_hf_model(folder, "llama", vocab_size=601, max_position_embeddings=200_000)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"<img src={number}>" for number in range(300)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="module")
def site(browser, model):
    with Server(model, "--threads", 1) as running:
        yield running


@pytest.fixture
def page(browser, site):
    page = Page(browser, site.url)
    yield page
    assert not page.all("main img, main b")
    assert page.console() == []


def ask(site, route, **body):
    return site.http.post(f"/v1/{route}", json=body).raise_for_status().json()


def test_a_completion_equals_the_api_and_stays_text(page, site):
    options = {"temperature": 1.5, "top_p": 0.8, "top_k": 40, "seed": 3, "max_tokens": 50}
    page.run(prompt=MARKUP, **options)
    expected = ask(site, "completions", prompt=MARKUP, **options)
    text = expected["choices"][0]["text"]
    assert "<img" in text
    assert page.texts("#complete .prose span") == [MARKUP, text]
    assert page.figures()["tokens"] == str(expected["usage"]["completion_tokens"])
    page.run(stop="src=")
    assert page.text("#complete .written") == text.partition("src=")[0]
    assert page.figures()["ending"] == "Finished"


def test_figures_are_live_and_stop_frees_the_server(page, site):
    page.fill(temperature=0, max_tokens=150_000)
    page.field("run").click()
    seen = wait_until(lambda: int(page.figures().get("tokens", 0)))
    wait_until(lambda: int(page.figures()["tokens"]) > seen)
    assert float(page.figures()["tokens/s"]) > 0
    assert site.metrics()["mtnlg_choices_running"] == 1
    page.field("halt").click()
    page.wait()
    assert (page.figures()["ending"], page.error()) == ("Stopped", "")
    assert page.text("#complete .written")
    wait_until(lambda: site.metrics()["mtnlg_cache_pages_used"] == 0)


def test_chat_sends_its_history_until_it_is_cleared(page, site):
    page.open("chat")
    page.fill(system="Be brief.", **GREEDY)
    messages = [{"role": "system", "content": "Be brief."}]
    for question in (MARKUP, "And then?"):
        page.fill(message=question)
        page.field("message").send_keys(Keys.ENTER)
        page.wait()
        messages.append({"role": "user", "content": question})
        reply = ask(site, "chat/completions", messages=messages, **GREEDY)["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": reply})
    assert "<img" in reply
    assert page.texts(".message") == [message["content"] for message in messages[1:]]
    page.field("clear").click()
    page.run(message=MARKUP)
    assert page.texts(".message") == [message["content"] for message in messages[1:3]]


def test_a_refused_message_shows_the_reason_and_is_not_lost(page):
    page.open("chat")
    page.run(message="Hello", max_tokens=300_000)
    assert "max_tokens" in page.error()
    assert (page.texts(".message"), page.field("message").get_property("value")) == ([], "Hello")
    assert ["400" in line for line in page.console()] == [True]
    page.run(**GREEDY)
    assert (page.error(), len(page.all(".message"))) == ("", 2)


def test_the_answer_is_marked_at_code_point_offsets(page, site):
    context = f"🙂🙂🙂\n{MARKUP} the quick brown fox jumps over a lazy dog, or so they say."
    replies = {f"Why {n}?": ask(site, "answer", context=context, question=f"Why {n}?", extractive=True) for n in "abc"}
    question, reply = max(replies.items(), key=lambda pair: pair[1]["start"])
    assert reply["start"] > 3, "the answer must lie beyond the emoji"
    page.open("answer")
    page.run(context=context, question=question)
    assert page.text("mark") == page.text("#answer .headline") == reply["answer"]
    assert (
        page.driver.execute_script("return arguments[0].previousSibling.data", page.one("mark"))
        == (context[: reply["start"]])
    )
    assert page.text("#answer .prose") == context
    page.field("extractive").click()
    page.run()
    assert page.text("#answer .headline") == ask(site, "answer", context=context, question=question)["answer"]
    assert not page.all("mark")


def test_bars_are_as_long_as_the_probabilities(page, site):
    choices = [MARKUP, "the", "object"]
    page.open("choose")
    page.run(prompt="It is", choices="\n\n".join(choices), normalize="tokens")
    reply = ask(site, "choose", prompt="It is", choices=choices, normalize="tokens")
    assert page.texts("#choose .name") == choices
    assert page.text("#choose .best .name") == choices[reply["index"]]
    shown = [float(value.rstrip("%")) / 100 for value in page.texts("#choose .value")]
    assert shown == pytest.approx(reply["probabilities"], abs=0.001)
    page.driver.execute_script("document.getAnimations().forEach((animation) => animation.finish())")
    widths = [fill.rect["width"] / page.one("#choose .track").rect["width"] for fill in page.all("#choose .fill")]
    assert widths == pytest.approx(reply["probabilities"], abs=0.01)


def test_reason_shows_every_vote(page):
    page.open("reason")
    page.run(choices=f"{MARKUP}\nno", samples=3)
    votes = [int(value.removesuffix(" of 3")) for value in page.texts("#reason .value")]
    assert sum(votes) == 3 and votes == sorted(votes, reverse=True)
    assert page.text("#reason .headline") == page.text("#reason .best .name") in (MARKUP, "no")


def test_a_summary_equals_the_api(page, site):
    page.open("summarize")
    page.run(text=MARKUP)
    assert page.text("#summarize .prose") == ask(site, "summarize", text=MARKUP)["summary"] != ""


def test_the_keyboard_reaches_every_tab_and_runs_it(page):
    page.one("#complete-tab").click()
    for tab in [*TABS[1:], TABS[0]]:
        page.driver.switch_to.active_element.send_keys(Keys.ARROW_RIGHT)
        assert [form.get_attribute("id") for form in page.all("main form") if form.is_displayed()] == [tab]
    page.driver.switch_to.active_element.send_keys(Keys.TAB)
    assert page.driver.switch_to.active_element == page.field("prompt")
    page.field("prompt").send_keys(Keys.CONTROL, Keys.ENTER)
    page.wait()
    assert int(page.figures()["tokens"]) > 0


def test_every_example_runs_and_fits_a_phone(page):
    screen = {"width": 340, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    try:
        for tab in TABS:
            page.open(tab)
            page.run()
            assert page.error() == "" and page.all(f"#{tab} .result > *"), tab
            assert page.driver.execute_script("return document.documentElement.scrollWidth") <= screen["width"], tab
    finally:
        page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_page_loads_only_its_own_files_and_cannot_parse_markup(page, site):
    loaded = page.driver.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(url.startswith(f"{site.url}/") for url in loaded)
    policy = site.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and set(re.findall(r"-src ([^;]+)", policy)) == {"'none'", "'self'"}
    with pytest.raises(JavascriptException, match="TrustedHTML"):
        page.driver.execute_script("document.body.innerHTML = '<b>bold</b>'")
    page.console()


def test_a_key_is_asked_for_and_a_lost_server_is_reported(browser, model):
    with Server(model, "--threads", 1, "--api-key", "sesame") as locked:
        page = Page(browser, locked.url)
        key = page.one("#unlock input")
        key.send_keys("wrong", Keys.ENTER)
        wait_until(lambda: "did not accept" in page.one("#unlock .error").text)
        key.clear()
        key.send_keys("sesame", Keys.ENTER)
        wait_until(lambda: not key.is_displayed())
        assert page.text("#model b") == "tiny"
        page.fill(temperature=0, max_tokens=150_000)
        page.field("run").click()
        wait_until(page.figures)
    page.wait()
    assert page.error() == "The connection broke before the reply ended."
    wait_until(lambda: page.text("#model") == "The server cannot be reached.")
