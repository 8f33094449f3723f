"""`reason` with the test in the model's place: which solution it shows, and how a reasoning model is asked."""

import pytest

from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks.reason import reason
from mtnlg_serve.tasks.schemas import ReasonRequest
from support.chat_models import CHATML, MODEL_OPENS, PROMPT_OPENS, ScriptedChat, byte_tokenizer


def run(tokenizer, solutions, choices=None):
    """`solutions` maps steps to what the model concludes from them. The first choice is always the likeliest."""

    def outputs(request):
        if request.endings:
            scores = ([(-1.0 - place, [])] for place in range(len(request.endings)))
            return [OutputChunk(0, request, "", [], [], [], score, "stop") for score in scores]
        asked.append(request)
        prompt = tokenizer.decode(request.prompt)
        texts = [answer for steps, answer in solutions.items() if f"{steps}\n" in prompt] or solutions
        return [
            OutputChunk(0, request, text, tokenizer.encode(text), list(range(len(text))), [], [], "stop")
            for text in texts
        ]

    params = ReasonRequest(question="Well?", choices=choices, samples=len(solutions))
    steps, chunks, asked = reason(ScriptedChat(tokenizer).input_processor, params), None, []
    try:
        while True:
            chunks = [chunk for request in steps.send(chunks) for chunk in outputs(request)]
    except StopIteration as end:
        return end.value, asked


@pytest.mark.parametrize(
    ("solutions", "choices", "shown", "reached"),
    [
        ({"7 + 5 = 12": "12", "3 + 4 = 7 apples": "7"}, ["7", "9"], "3 + 4 = 7 apples", True),
        ({"7 + 5 = 12": "7", "It is 9": "9"}, ["7", "9"], "7 + 5 = 12", False),
        ({"It is a cat": "dog", "It barks": "a dog"}, ["dog", "cat"], "It barks", True),
        ({"It swims": "a fish"}, ["dog", "cat"], "It swims", False),
        ({"2 + 2 = 5": "4", "2 + 2 = 4": "4"}, None, "2 + 2 = 4", True),
    ],
)
def test_the_steps_end_in_the_answer_or_the_reply_says_that_none_did(solutions, choices, shown, reached):
    reply, _ = run(byte_tokenizer(CHATML), solutions, choices)
    assert (reply.steps, reply.reached, sum(reply.votes.values())) == ([shown], reached, len(solutions))


@pytest.mark.parametrize("template", [MODEL_OPENS, PROMPT_OPENS], ids=["model opens", "prompt opens"])
def test_a_reasoning_model_thinks_in_its_own_form(template):
    tokenizer = byte_tokenizer(template, "special")
    reply, (thinking, answering) = run(tokenizer, {"It barks": "a dog"})
    assert (reply.steps, reply.answer) == (["It barks"], "a dog")
    assert thinking.sampling.stop == ["</think>"] and thinking.spelled_ids == set(tokenizer.encode("</think>"))
    ending = tokenizer.encode("assistant\n<think>\nIt barks\n</think>\n\nSo the answer is")
    assert answering.prompt[-len(ending) :] == ending
