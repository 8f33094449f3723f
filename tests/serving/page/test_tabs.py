"""Each tab shows what the API gives."""

import re

import pytest
from selenium.common import JavascriptException
from selenium.webdriver import Keys

from support.berts import LABELS
from support.page_models import ANSWER, MARKUP, THOUGHT
from support.servers import wait_until

pytestmark = pytest.mark.slow
TABS = ["complete", "chat", "answer", "choose", "reason", "summarize"]
GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture
def page(visit, site):
    return visit(site)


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
    page.start(temperature=0, max_tokens=150_000)
    seen = wait_until(lambda: int(page.figures().get("tokens", 0)))
    wait_until(lambda: int(page.figures()["tokens"]) > seen)
    assert float(page.figures()["tokens/s"]) > 0
    assert site.metrics()["mtnlg_choices_running"] == 1
    page.field("halt").click()
    page.wait()
    assert (page.figures()["ending"], page.error()) == ("Stopped", "")
    assert page.text("#complete .written")
    site.wait_until_empty()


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


def test_the_page_loads_only_its_own_files_and_cannot_parse_markup(page, site):
    loaded = page.driver.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(url.startswith(f"{site.url}/") for url in loaded)
    policy = site.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and set(re.findall(r"-src ([^;]+)", policy)) == {"'none'", "'self'"}
    with pytest.raises(JavascriptException, match="TrustedHTML"):
        page.driver.execute_script("document.body.innerHTML = '<b>bold</b>'")
    page.console()


def test_thinking_is_shown_apart_and_folds_away(visit, thinker, screen):
    page = visit(thinker, screen)
    page.open("chat")
    page.run(message="Ponder this.", temperature=0, max_tokens=2)
    assert page.is_in_view(".thinking p") and page.text(".thinking p") == THOUGHT
    assert (page.text(".assistant"), page.figures()["ending"]) == ("", "Token limit")
    page.run(message="Ponder more.", max_tokens="")
    assert (page.texts(".thinking p"), page.texts(".assistant")) == ([THOUGHT] * 2, ["", ANSWER])
    assert [each.get_property("open") for each in page.all(".thinking")] == [True, False]
    page.all(".thinking summary")[1].click()
    assert page.all(".thinking p")[1].is_displayed()


def test_entities_are_marked_and_the_example_has_the_models_own_mask(visit, tagger):
    page, text = visit(tagger), "🙂 <b>Ada</b> names a block of the class."
    assert page.tabs() == ["Entities", "Fill mask", "Embed"]
    page.open("entities")
    page.run(text=text)
    (result,) = ask(tagger, "entities", texts=[text])["results"]
    assert page.text("#entities .prose") == text and page.all("#entities mark")
    assert page.texts("#entities .value") == [f"<b>, {each['score']:.1%}" for each in result["entities"]] != []
    page.open("fill-mask")
    page.run()
    assert len(page.all("#fill-mask mark")) == 2 and "<mask>" in page.texts("#fill-mask label")[0]


def test_an_encoder_has_the_tabs_of_its_heads(visit, reader):
    page = visit(reader)
    assert page.tabs() == ["Answer", "Classify", "Fill mask", "Embed"]
    assert page.is_in_view("#answer h2") and not page.one("#answer .check").is_displayed()
    page.open("answer")
    question = {"context": "🙂 Café is a name.", "question": "What is it?"}
    page.run(**question)
    assert page.text("#answer mark") == ask(reader, "answer", **question)["answer"]

    page.open("classify")
    page.run(text="a", second="b")
    (result,) = ask(reader, "classify", texts=["a"], second_texts=["b"])["results"]
    assert page.texts("#classify .name") == LABELS
    assert page.texts("#classify .value") == [f"{share:.1%}" for share in result["probabilities"]]

    page.open("embeddings")
    page.run(query="a name", texts="the block\na name")
    assert page.texts("#embeddings .name") == ["a name", "the block"]
    assert page.texts("#embeddings .value")[0] == "1.000"
    assert not page.all("#embeddings .note")
    page.run(texts="the block " * 100)
    assert re.search(r"left out \d+ tokens", page.text("#embeddings .note"))


def test_documents_are_ranked_as_the_api_ranks_them(visit, ranker, screen):
    documents = ["the block", "<b>a</b> name", "a function is an object", "it is bound"]
    results = ask(ranker, "rerank", query="a name", documents=documents)["results"]
    assert [each["index"] for each in results] != [0, 1, 2, 3]
    page = visit(ranker, screen)
    assert page.is_in_view("#rerank h2")
    page.open("rerank")
    page.run(query="a name", documents="\n\n".join(documents))
    assert page.texts("#rerank .name") == [documents[each["index"]] for each in results]
    assert page.texts("#rerank .value") == [f"{each['relevance_score']:.3f}" for each in results]
    assert page.is_in_view("#rerank .bars")
