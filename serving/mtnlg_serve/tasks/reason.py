"""Self-consistency: samples solutions from one prompt, asks each for its final answer, and counts the votes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mtnlg.text.reply_forms import ReasoningForm
from mtnlg.text.template_traits import traits_of
from mtnlg_serve.engine.messages import Request, SamplingParams
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks.choose import total_logprob
from mtnlg_serve.tasks.prompts import Prompter
from mtnlg_serve.tasks.rounds import Steps, in_rounds
from mtnlg_serve.tasks.schemas import ReasonReply, ReasonRequest

_OPENING = "Let's think step by step.\n"
_CONCLUSION = "So the answer is"
_STEPS_TOKENS, _THINKING_TOKENS, _ANSWER_TOKENS = 256, 4096, 16
_NUMBER = re.compile(r"[$\u20ac\u00a3]?(-?\d[\d,]*(?:\.\d+)?)")


class _Frame(NamedTuple):
    """What surrounds a solution."""

    prompt: list[int]
    stops: list[str]
    conclusion: list[int]
    default_tokens: int


def reason(input_processor: InputProcessor, params: ReasonRequest) -> Steps[ReasonReply]:
    choices = params.choices or []
    if len(set(choices)) < len(choices):
        raise bad_field("choices", "two are the same, and would split their votes. Give each once.")
    shots = [
        (f"Question: {each.question}", _OPENING + "\n".join([*each.steps, f"{_CONCLUSION} {each.answer}."]))
        for each in params.examples
    ]
    prompter = Prompter(input_processor, "question", "\nAnswer:", shots)
    listed = "".join(f"\n- {choice}" for choice in choices)
    query = f"Question: {params.question}" + (listed and f"\nChoices:{listed}")
    form = traits_of(input_processor.template("question")).reasoning_form if input_processor.is_chat_model else None
    frame = _own_frame(input_processor, params, query, form) if form else _plain_frame(prompter, query)
    endings = [input_processor.encode_continuation(f" {choice.strip()}", "choices") for choice in choices]
    answer_tokens = max(map(len, endings), default=_ANSWER_TOKENS)
    room = input_processor.context - len(frame.prompt) - len(frame.conclusion) - answer_tokens
    if room < (params.max_tokens or 1):
        raise prompter.no_room("question" if room < 1 else "max_tokens")

    sampling = SamplingParams(
        max_tokens=params.max_tokens or min(room, frame.default_tokens),
        temperature=params.temperature,
        seed=params.seed,
        n=params.samples,
        stop=frame.stops,
    )
    request = input_processor.generation(frame.prompt, sampling)
    request.spelled_ids = frozenset(token for text, token in input_processor.marker_ids.items() if text in frame.stops)
    solutions = yield [request]
    # The sampled tokens, not their text tokenized anew: they are sure to fit, and are in the prefix cache.
    prompts = [frame.prompt + _trimmed(each.tokens, each.offsets, each.text) + frame.conclusion for each in solutions]
    answers = own_answers = yield from _free_answers(input_processor, prompts, max(answer_tokens, _ANSWER_TOKENS))
    if choices:
        answers = yield from _chosen_answers(input_processor, prompts, choices, endings)
    votes = Counter(filter(None, answers)) or Counter(answers)
    winner = votes.most_common(1)[0][0]
    voters = [index for index, answer in enumerate(answers) if answer == winner]
    reaching = [index for index in voters if _reaches(solutions[index].text, own_answers[index], winner, choices)]
    steps = [line.strip() for line in solutions[(reaching or voters)[0]].text.splitlines() if line.strip()]
    return ReasonReply(answer=winner, steps=steps, votes=dict(votes.most_common()), reached=bool(reaching))


def _plain_frame(prompter: Prompter, query: str) -> _Frame:
    input_processor, stops = prompter.input_processor, [_CONCLUSION, "\nQuestion:"]
    return _Frame(
        prompter.tokens(query, _OPENING),
        stops if input_processor.is_chat_model else [*stops, "\n\n\n"],
        input_processor.encode_continuation(f"\n{_CONCLUSION}", "question"),
        _STEPS_TOKENS,
    )


def _own_frame(input_processor: InputProcessor, params: ReasonRequest, query: str, form: ReasoningForm) -> _Frame:
    """A reasoning model's solution is its thinking, and its answer follows that."""
    messages = []
    for each in params.examples:  # Templates drop past reasoning, so the steps go in the content.
        reply = "\n".join([*each.steps, f"{_CONCLUSION} {each.answer}."])
        messages += [{"role": "user", "content": f"Question: {each.question}"}, {"role": "assistant", "content": reply}]
    messages.append({"role": "user", "content": query})
    prompt = input_processor.conversation(messages, "question", chat_template_kwargs={"enable_thinking": True})

    def marker(text: str) -> list[int]:
        special = input_processor.marker_ids.get(text)
        return input_processor.encode_continuation(text, "question") if special is None else [special]

    newline = input_processor.encode_continuation("\n", "question")
    if not input_processor.tokenizer("question").decode(prompt).rstrip().endswith(form.opening):
        prompt += marker(form.opening) + newline
    conclusion = input_processor.encode_continuation(f"\n\n{_CONCLUSION}", "question")
    return _Frame(prompt, [form.closing], newline + marker(form.closing) + conclusion, _THINKING_TOKENS)


def _reaches(solution: str, own_answer: str, answer: str, choices: Sequence[str]) -> bool:
    """A vote goes to the likeliest choice, even after steps that end in something else."""
    if not (answer and solution.strip()):
        return False
    last_line, key = solution.strip().rpartition("\n")[2], _vote_key(answer)
    if _NUMBER.fullmatch(key) and (numbers := _NUMBER.findall(last_line.rpartition("=")[2])):
        return key in map(_vote_key, numbers)
    named = {choice for choice in choices if re.search(rf"(?<!\w){re.escape(choice.strip())}(?!\w)", last_line)}
    return named == {answer} or (_vote_key(own_answer) == key and (answer in named or not named))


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


def _free_answers(input_processor: InputProcessor, prompts: Iterable[list[int]], tokens: int) -> Steps[list[str]]:
    def request(prompt: list[int]) -> Request:
        max_tokens = min(tokens, input_processor.context - len(prompt))
        return input_processor.generation(
            prompt, SamplingParams(max_tokens=max_tokens, temperature=0.0, stop=[". ", ".\n"])
        )

    chunks = yield from in_rounds(map(request, prompts))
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
