"""Self-consistency: samples solutions from one prompt, asks each for its final answer, and counts the votes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from mtnlg_serve.engine.messages import SamplingParams
from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks.choose import total_logprob
from mtnlg_serve.tasks.prompts import Prompter
from mtnlg_serve.tasks.rounds import Steps, in_rounds
from mtnlg_serve.tasks.schemas import ReasonReply, ReasonRequest

_OPENING = "Let's think step by step.\n"
_CONCLUSION = "So the answer is"
_USUAL_TOKENS, _ANSWER_TOKENS = 256, 16
_NUMBER = re.compile(r"[$\u20ac\u00a3]?(-?\d[\d,]*(?:\.\d+)?)")


def reason(input_processor: InputProcessor, asked: ReasonRequest) -> Steps[ReasonReply]:
    if asked.choices and len(set(asked.choices)) < len(asked.choices):
        raise BadRequest("choices: two are the same, and would split their votes. Give each once.", "choices")
    shots = [
        (f"Question: {each.question}", _OPENING + "\n".join([*each.steps, f"{_CONCLUSION} {each.answer}."]))
        for each in asked.examples
    ]
    prompter = Prompter(input_processor, "question", "\nAnswer:", shots)
    listed = "".join(f"\n- {choice}" for choice in asked.choices or ())
    prompt = prompter.tokens(f"Question: {asked.question}" + (listed and f"\nChoices:{listed}"), _OPENING)
    conclusion = input_processor.following(f"\n{_CONCLUSION}", "question")
    endings = [input_processor.following(f" {choice.strip()}", "choices") for choice in asked.choices or ()]
    answer_tokens = max(map(len, endings), default=_ANSWER_TOKENS)
    room = input_processor.context - len(prompt) - len(conclusion) - answer_tokens
    if room < (asked.max_tokens or 1):
        raise prompter.no_room("question" if room < 1 else "max_tokens")

    stops = [_CONCLUSION, "\nQuestion:"]
    sampling = SamplingParams(
        max_tokens=asked.max_tokens or min(room, _USUAL_TOKENS),
        temperature=asked.temperature,
        seed=asked.seed,
        n=asked.samples,
        stop=stops if input_processor.is_chat_model else [*stops, "\n\n\n"],
    )
    solutions = yield [input_processor.generation(prompt, sampling)]
    # The sampled tokens, not their text tokenized anew: they are sure to fit, and are in the prefix cache.
    prompts = (prompt + _kept(each.tokens, each.offsets, each.text) + conclusion for each in solutions)
    if asked.choices:
        answers = yield from _held_answers(input_processor, prompts, asked.choices, endings)
    else:
        answers = yield from _free_answers(input_processor, prompts)
    votes = Counter(filter(None, answers)) or Counter(answers)
    winner = votes.most_common(1)[0][0]
    steps = [line.strip() for line in solutions[answers.index(winner)].text.splitlines() if line.strip()]
    return ReasonReply(answer=winner, steps=steps, votes=dict(votes.most_common()))


def _kept(tokens: list[int], offsets: list[int], text: str) -> list[int]:
    """Without the stop string, the end token and any space before them."""
    end = len(text.rstrip())
    return [token for token, offset in zip(tokens, offsets, strict=True) if offset < end]


def _held_answers(
    input_processor: InputProcessor, prompts: Iterable[list[int]], choices: Sequence[str], endings: list[list[int]]
) -> Steps[list[str]]:
    pieces = yield from in_rounds(input_processor.scoring(prompt, endings) for prompt in prompts)
    scores = [total_logprob(piece) / len(piece.prompt_logprobs) for piece in pieces]
    rows = (scores[start : start + len(choices)] for start in range(0, len(scores), len(choices)))
    return [choices[row.index(max(row))] for row in rows]


def _free_answers(input_processor: InputProcessor, prompts: Iterable[list[int]]) -> Steps[list[str]]:
    sampling = SamplingParams(max_tokens=_ANSWER_TOKENS, temperature=0.0, stop=[". ", ".\n"])
    pieces = yield from in_rounds(input_processor.generation(prompt, sampling) for prompt in prompts)
    spellings: dict[str, str] = {}
    answers = [_tidy(piece.text) for piece in pieces]
    return [spellings.setdefault(_meaning(answer), answer) for answer in answers]


def _tidy(text: str) -> str:
    """Models often restate the sum, as in `3 + 4 = 7`."""
    answer = re.split(r"(?<=\d) = ", text.lstrip(": \n").partition("\n")[0])[-1]
    return answer.strip(" *\"'`").rstrip(" .!*\"'`")


def _meaning(answer: str) -> str:
    """What answers share if they count as one: `$1,200`, `1200.0` and `1200 apples`; or `The Moon` and `moon`."""
    if len(numbers := _NUMBER.findall(answer)) == 1 and _NUMBER.match(answer):
        number: str = numbers[0].replace(",", "")
        return number.rstrip("0").rstrip(".") if "." in number else number
    return re.sub(r"^(the|an?) ", "", " ".join(answer.casefold().split()))
