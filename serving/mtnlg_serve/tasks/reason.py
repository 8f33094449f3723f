"""Self-consistency: samples solutions from one prompt, asks each for its final answer, and counts the votes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from mtnlg_serve.engine.messages import SamplingParams
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks.choose import total_logprob
from mtnlg_serve.tasks.prompts import Prompter
from mtnlg_serve.tasks.rounds import Steps, in_rounds
from mtnlg_serve.tasks.schemas import ReasonReply, ReasonRequest

_OPENING = "Let's think step by step.\n"
_CONCLUSION = "So the answer is"
_DEFAULT_MAX_TOKENS, _ANSWER_TOKENS = 256, 16
_NUMBER = re.compile(r"[$\u20ac\u00a3]?(-?\d[\d,]*(?:\.\d+)?)")


def reason(input_processor: InputProcessor, params: ReasonRequest) -> Steps[ReasonReply]:
    if params.choices and len(set(params.choices)) < len(params.choices):
        raise bad_field("choices", "two are the same, and would split their votes. Give each once.")
    shots = [
        (f"Question: {each.question}", _OPENING + "\n".join([*each.steps, f"{_CONCLUSION} {each.answer}."]))
        for each in params.examples
    ]
    prompter = Prompter(input_processor, "question", "\nAnswer:", shots)
    listed = "".join(f"\n- {choice}" for choice in params.choices or ())
    prompt = prompter.tokens(f"Question: {params.question}" + (listed and f"\nChoices:{listed}"), _OPENING)
    conclusion = input_processor.encode_continuation(f"\n{_CONCLUSION}", "question")
    endings = [input_processor.encode_continuation(f" {choice.strip()}", "choices") for choice in params.choices or ()]
    answer_tokens = max(map(len, endings), default=_ANSWER_TOKENS)
    room = input_processor.context - len(prompt) - len(conclusion) - answer_tokens
    if room < (params.max_tokens or 1):
        raise prompter.no_room("question" if room < 1 else "max_tokens")

    stops = [_CONCLUSION, "\nQuestion:"]
    sampling = SamplingParams(
        max_tokens=params.max_tokens or min(room, _DEFAULT_MAX_TOKENS),
        temperature=params.temperature,
        seed=params.seed,
        n=params.samples,
        stop=stops if input_processor.is_chat_model else [*stops, "\n\n\n"],
    )
    solutions = yield [input_processor.generation(prompt, sampling)]
    # The sampled tokens, not their text tokenized anew: they are sure to fit, and are in the prefix cache.
    prompts = (prompt + _trimmed(each.tokens, each.offsets, each.text) + conclusion for each in solutions)
    if params.choices:
        answers = yield from _chosen_answers(input_processor, prompts, params.choices, endings)
    else:
        answers = yield from _free_answers(input_processor, prompts)
    votes = Counter(filter(None, answers)) or Counter(answers)
    winner = votes.most_common(1)[0][0]
    steps = [line.strip() for line in solutions[answers.index(winner)].text.splitlines() if line.strip()]
    return ReasonReply(answer=winner, steps=steps, votes=dict(votes.most_common()))


def _trimmed(tokens: list[int], offsets: list[int], text: str) -> list[int]:
    """Without the stop string, the end token and any space before them."""
    end = len(text.rstrip())
    return [token for token, offset in zip(tokens, offsets, strict=True) if offset < end]


def _chosen_answers(
    input_processor: InputProcessor, prompts: Iterable[list[int]], choices: Sequence[str], endings: list[list[int]]
) -> Steps[list[str]]:
    chunks = yield from in_rounds(input_processor.scoring(prompt, endings) for prompt in prompts)
    scores = [total_logprob(chunk) / len(chunk.prompt_logprobs) for chunk in chunks]
    rows = (scores[start : start + len(choices)] for start in range(0, len(scores), len(choices)))
    return [choices[row.index(max(row))] for row in rows]


def _free_answers(input_processor: InputProcessor, prompts: Iterable[list[int]]) -> Steps[list[str]]:
    sampling = SamplingParams(max_tokens=_ANSWER_TOKENS, temperature=0.0, stop=[". ", ".\n"])
    chunks = yield from in_rounds(input_processor.generation(prompt, sampling) for prompt in prompts)
    first_forms: dict[str, str] = {}
    answers = [_tidy(chunk.text) for chunk in chunks]
    return [first_forms.setdefault(_vote_key(answer), answer) for answer in answers]


def _tidy(text: str) -> str:
    """Models often restate the sum, as in `3 + 4 = 7`."""
    answer = re.split(r"(?<=\d) = ", text.lstrip(": \n").partition("\n")[0])[-1]
    return answer.strip(" *\"'`").rstrip(" .!*\"'`")


def _vote_key(answer: str) -> str:
    """Equal for answers that count as one: `$1,200`, `1200.0` and `1200 apples`; or `The Moon` and `moon`."""
    if len(numbers := _NUMBER.findall(answer)) == 1 and _NUMBER.match(answer):
        number: str = numbers[0].replace(",", "")
        return number.rstrip("0").rstrip(".") if "." in number else number
    return re.sub(r"^(the|an?) ", "", " ".join(answer.casefold().split()))
