"""The four tasks: their mechanics on tiny random models, and their sense on pretrained ones."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.text.special_tokens import LiteralTokenizer
from mtnlg_serve import LLM
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks.choose import choose
from mtnlg_serve.tasks.prompts import Prompter
from mtnlg_serve.tasks.reason import _vote_key
from mtnlg_serve.tasks.relevance import relevance
from mtnlg_serve.tasks.rounds import ROUND_CHOICES
from mtnlg_serve.tasks.schemas import ChooseRequest
from mtnlg_serve.tasks.windows import windows
from support import tiny
from support.chat_models import save_chat_model

LONG = tiny.TEXT[:4000]
CHOICES = ["yes", "not at all", "日本語"]

fragments = [
    "word ",
    "é",
    "e\u0301",
    "日本語",
    "🙂",
    "\n",
    ". ",
    "  ",
    '"',
    "\\",
    "/",
    "<|endoftext|>",
    "\ufffd",
    "\x00",
]
passages = st.lists(st.sampled_from(fragments) | st.text(max_size=3), max_size=60).map("".join).filter(str.strip)


@pytest.fixture(scope="module", params=["base", "chat"])
def llm(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "chat":
        save_chat_model(folder, context=240)
    else:
        tiny.save_hf_model(folder, "gpt2", n_positions=160)
    with LLM(folder) as loaded:
        yield loaded


@pytest.fixture
def rounds(llm, monkeypatch):
    """The requests of each round that the test runs."""
    seen, run = [], llm._run
    monkeypatch.setattr(llm, "_run", lambda requests: seen.append(requests) or run(requests))
    return seen


def prompts(llm, rounds):
    return [llm._token_bytes.prompt_text(request.prompt) for requests in rounds for request in requests]


@settings(max_examples=40)
@given(passages, st.integers(1, 12))
def test_an_extractive_answer_is_a_span(llm, passage, max_tokens):
    reply = llm.answer(passage, "What?", extractive=True, max_tokens=max_tokens)
    assert passage[reply.start : reply.end] == reply.answer if reply.answer else reply.start is None
    assert reply.answer or max_tokens < 5  # A space and a character may take five tokens.


def test_no_kind_of_space_is_an_extractive_answer(llm):
    for space in filter(str.isspace, map(chr, range(0x110000))):
        assert llm.answer(f"0{space}", "What?", extractive=True, max_tokens=5).answer == "0", ascii(space)


@settings(max_examples=40)
@given(passages, st.sampled_from([0.0, 0.2]))
def test_windows_fit_and_cover_the_text(llm, passage, overlap):
    prompter = Prompter(llm._input_processor, "text", "\nAnswer:", [])
    cut = list(windows(prompter, passage, prompter.tokens, llm.context - 50, overlap, "text"))
    assert all(len(each.prompt) <= 50 and passage.startswith(each.text, each.start) for each in cut)
    covered = {each.start + place for each in cut for place in range(len(each.text))}
    assert all(place in covered or character.isspace() for place, character in enumerate(passage))


def test_a_long_passage_is_read_in_bounded_rounds(llm, rounds):
    example = {"context": "A b", "question": "C", "answer": "b"}
    reply = llm.answer(LONG, "What?", extractive=True, max_tokens=8, examples=[example])
    assert reply.answer and LONG[reply.start : reply.end] == reply.answer
    assert len(rounds) > 2 and max(map(len, rounds)) == ROUND_CHOICES
    assert all("Passage: A b" in prompt and "What?" in prompt for prompt in prompts(llm, rounds))


def test_rare_words_in_one_sentence_make_a_window_relevant():
    texts = ["The mill is old. The otter is wet.", "The otter eats urchins. The end.", "The eats. The otter.", "..."]
    scores = relevance("The Otter eats what?", texts)
    assert scores[1] == max(scores) > scores[2] > scores[3] == 0
    assert relevance("灯台は誰が設計した", ["猫は寝た。", "灯台を設計した。"]) == pytest.approx(
        [math.log(8), math.log(2048)]
    )


def test_special_token_text_stays_text(llm, rounds):
    def special(text):
        llm.answer(text, "Who?", max_tokens=2)
        llm.choose(text, ["a", text])
        llm.summarize(text, max_tokens=2)
        llm.reason(text, samples=1, max_tokens=1, temperature=0)
        asked = [request for requests in rounds[:-1] for request in requests]
        rounds.clear()
        return [list(filter(llm._token_bytes.is_special, itertools.chain(x.prompt, *x.endings))) for x in asked]

    assert special("<|endoftext|><|im_end|>") == special("a")


def test_choose_tokenizes_a_long_prompt_once_for_all_of_its_choices(endless, monkeypatch):
    prompt, read = "a b " * 62_500, []
    tokenizer = tiny.tokenizer()
    processor, encode = InputProcessor(find_model(endless.folder).config, tokenizer, 200_000), LiteralTokenizer.encode
    monkeypatch.setattr(LiteralTokenizer, "encode", lambda own, *given: read.append(given[0]) or encode(own, *given))
    (request,) = next(choose(processor, ChooseRequest(prompt=prompt + "c", choices=[f"d{x}" for x in range(128)])))
    assert len(prompt) < sum(map(len, read)) < 2 * len(prompt)
    assert (request.prompt, request.endings[5]) == (tokenizer.encode(prompt + "c"), tokenizer.encode(" d5"))


@pytest.mark.parametrize("normalize", ["none", "tokens", "characters", "unconditional"])
def test_choose_normalises_the_models_scores(llm, normalize):
    spaced = [f" {choice}" for choice in CHOICES]
    scores, alone = llm.score("Q: a\nA: b\n\nQ: c\nA:", spaced), llm.score("Answer:", spaced)
    wanted = {
        "none": [score.logprob for score in scores],
        "tokens": [score.logprob / len(score.token_ids) for score in scores],
        "characters": [score.logprob / len(choice) for score, choice in zip(scores, CHOICES, strict=True)],
        "unconditional": [score.logprob - other.logprob for score, other in zip(scores, alone, strict=True)],
    }[normalize]
    reply = llm.choose("Q: c\nA:", CHOICES, normalize=normalize, examples=[{"prompt": "Q: a\nA:", "answer": "b"}])
    assert reply.logprobs == pytest.approx([score.logprob for score in scores], abs=1e-4)
    assert reply.probabilities == pytest.approx([math.exp(x) / sum(map(math.exp, wanted)) for x in wanted], abs=1e-4)
    assert reply.index == wanted.index(max(wanted))


@pytest.mark.parametrize("choices", [CHOICES, None])
def test_reason_counts_a_vote_for_each_sample_of_one_prompt(llm, rounds, choices):
    reply = llm.reason("Is it?", choices, samples=9, seed=4)
    assert [request.choices for request in rounds[0]] == [9]
    assert sum(reply.votes.values()) == 9 and reply.votes[reply.answer] == max(reply.votes.values())
    assert reply.steps and (choices is None or set(reply.votes) <= set(choices))
    assert llm.reason("Is it?", choices, samples=9, seed=4) == reply


def test_answers_that_mean_the_same_vote_together():
    groups = [["$1,200", "1200.0", "1200 apples"], ["120"], ["The  Moon", "moon"], ["1/2"], ["1/3"]]
    assert [len(set(map(_vote_key, group))) for group in groups] == [1] * 5
    assert len({_vote_key(group[0]) for group in groups}) == 5


def test_a_long_text_is_summarized_in_passes(llm, rounds):
    assert llm.summarize(LONG).summary
    assert len(rounds) > 3 and len(rounds[-1]) == 1 and max(map(len, rounds)) == ROUND_CHOICES
    read = "".join(prompts(llm, rounds))
    assert all(word in read for word in LONG.split() if len(word) < 12)


@pytest.mark.parametrize(
    ("field", "call"),
    [
        ("context: it is blank", lambda llm: llm.answer(" ", "What?")),
        ("context: it is blank", lambda llm: llm.answer("\x1f", "What?")),
        ("text: it is blank", lambda llm: llm.summarize("\x1c\u3000")),
        ("context", lambda llm: llm.answer("\ud800", "What?")),
        ("question", lambda llm: llm.answer("A", LONG)),
        ("examples", lambda llm: llm.answer("A", "B", examples=[{"context": LONG, "question": "C", "answer": "D"}])),
        ("examples", lambda llm: llm.summarize("A", examples=[{"text": "B"}])),
        ("choices", lambda llm: llm.choose("A", [])),
        ("choices", lambda llm: llm.choose("A", "yes")),
        ("prompt", lambda llm: llm.choose(LONG, ["a"])),
        ("normalize", lambda llm: llm.choose("A", ["a"], normalize="bytes")),
        ("choices", lambda llm: llm.reason("A", ["a", "a"])),
        ("samples", lambda llm: llm.reason("A", samples=0)),
        ("question", lambda llm: llm.reason(LONG)),
        ("max_tokens", lambda llm: llm.reason("A", max_tokens=500)),
        ("max_tokens", lambda llm: llm.summarize("A", max_tokens=500)),
    ],
)
def test_bad_requests_name_their_field(llm, rounds, field, call):
    with pytest.raises(MtnlgError, match=f"^{field}"):
        call(llm)
    assert not rounds


@pytest.mark.hub
def test_gpt2_chooses_and_extracts():
    with LLM("openai-community/gpt2", quantize="int8") as gpt2:
        assert gpt2.choose("She poured the coffee into a", ["cloud", "mug", "giraffe"]).index == 1
        reply = gpt2.answer("Café 🙂 Zoë opened in 1987, on a quiet street.", "When did it open?", extractive=True)
        assert (reply.answer, reply.start, reply.end) == ("1987", 21, 25)


@pytest.mark.hub
def test_smollm2_does_every_task():
    fact = "The lighthouse at Varga was designed by Irene Kowalski. It guides ships past the reef. "
    passage = tiny.TEXT[:2500] + "\n" + fact + "\n" + tiny.TEXT[2500:3500]
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="int8", cache_tokens=512) as smol:
        reply = smol.answer(passage, "Who designed the lighthouse?", extractive=True)
        assert reply.answer == passage[reply.start : reply.end] and reply.answer.endswith("Irene Kowalski")
        assert "lighthouse" in smol.summarize(fact).summary.lower()
        # Easy enough that rounding cannot tip the vote: between Rome and Paris, this model guesses.
        question = "The Eiffel Tower is in Paris. In which city is it?"
        verdict = smol.reason(question, ["a spoon", "Paris"], samples=7, max_tokens=24, seed=1)
        assert verdict.answer == "Paris"
