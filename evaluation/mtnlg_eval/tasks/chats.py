"""A file of chats: the loss of its replies, on the trainer's tokens, and how close greedy replies come to them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from statistics import fmean
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg_data.bert.metrics import squad_metrics
from mtnlg_data.chat_format import ChatFormat
from mtnlg_data.tables import Row
from mtnlg_eval.model import MtnlgLM, Tokens
from mtnlg_eval.statistics import perplexity, ratio_stderr
from mtnlg_eval.tasks.base import Data, Item, Options, Task

_FEWEST_NEW_TOKENS = 64


class ChatEvaluator:
    """An item is a chat. Each reply that training would learn follows the file's own earlier messages."""

    protocol = "the model's chat template; loss per reply token; greedy replies, by SQuAD's metrics and verbatim"

    def __init__(self, task: Task, data: Data, options: Options, model: MtnlgLM) -> None:
        self._model, self._chat = model, ChatFormat(model.engine.chat_tokenizer())
        self.total = len(data.rows)
        self.items = []
        for index in options.sample(self.total):
            try:
                turns = self._chat.turns(data.rows[index]["chat"])
            except MtnlgError as error:
                raise MtnlgError(f"chat {index + 1:,}: {error}") from None
            self.items.append(Item(index, list(self._chat.examples([turns]))))

    def run_requests(self, requests: list[Any]) -> list[Row]:
        chats = [list(_turns(request)) for request in requests]
        turns = list(chain.from_iterable(chats))
        scores, texts = iter(self._model.score_tokens(turns)), iter(self._greedy(turns))
        responses = []
        for chat in chats:
            own = [next(scores) for _ in chat]
            responses.append(
                {
                    "loglikelihoods": [score.logprob for score in own],
                    "tokens": sum(score.tokens for score in own),
                    "truncated": max(score.truncated for score in own),
                    "answer": [next(texts) for _ in chat],
                }
            )
        return responses

    def score(self, item: Item, response: Row) -> Row:
        expected = [self._chat.tokenizer.decode(reply, skip_special=True).strip() for _, reply in _turns(item.request)]
        scores = list(map(_compare, response["answer"], expected))
        metrics = {name: fmean(score[name] for score in scores) for name in scores[0]}
        return {"id": item.id, "metrics": metrics, "expected": expected, **response}

    def summarize(self, records: list[Row]) -> tuple[dict[str, float | None], Row]:
        sums = {"loss": [(-sum(record["loglikelihoods"]), record["tokens"]) for record in records]}
        for name in records[0]["metrics"]:
            sums[name] = [(x["metrics"][name] * len(x["answer"]), len(x["answer"])) for x in records]
        means = {name: math.fsum(x for x, _ in pairs) / sum(n for _, n in pairs) for name, pairs in sums.items()}
        results: dict[str, float | None] = means | {f"{name}_stderr": ratio_stderr(sums[name]) for name in sums}
        results["perplexity"], results["perplexity_stderr"] = perplexity(means["loss"], results["loss_stderr"])
        return results, {
            "unit": "reply token",
            "tokens": sum(record["tokens"] for record in records),
            "replies": sum(len(record["answer"]) for record in records),
            "truncated": sum(record["truncated"] > 0 for record in records),
        }

    def _greedy(self, turns: list[tuple[Tokens, Tokens]]) -> list[str]:
        """A reply may run to at least twice the expected one's length, if the context has room."""
        context, by_limit = self._model.max_length, defaultdict(list)
        for index, (prompt, reply) in enumerate(turns):
            room = max(context - len(prompt), min(len(reply), context - 1))
            by_limit[min(room, max(_FEWEST_NEW_TOKENS, 2 << len(reply).bit_length()))].append(index)
        # A model's generation config may set a penalty, with which the reply would not be the greedy one.
        sampling = {"temperature": 0.0, "repetition_penalty": 1.0, "stop_token_ids": [self._chat.end_id]}
        texts: dict[int, str] = {}
        for limit, indices in by_limit.items():
            prompts = [turns[index][0][limit - context :] for index in indices]
            texts |= zip(indices, self._model.engine.generate(prompts, max_tokens=limit, **sampling), strict=True)
        return [texts[index].strip() for index in range(len(turns))]


def _turns(examples: list[list[Tokens]]) -> Iterator[tuple[Tokens, Tokens]]:
    """Each reply, after all the tokens before it."""
    for runs in examples:
        for index in range(1, len(runs), 2):
            yield list(chain.from_iterable(runs[:index])), runs[index]


def _compare(answer: str, expected: str) -> dict[str, float]:
    """Reasoning counts in the loss, but is no part of the answer."""
    answer, expected = (text.rpartition("</think>")[2].strip() for text in (answer, expected))
    metrics = squad_metrics(answer, [expected])
    if not squad_metrics(expected, [expected])["f1"]:  # SQuAD's rules leave nothing of a reply such as "A" or "+".
        metrics = dict.fromkeys(metrics, float(answer.rstrip(".") == expected.rstrip(".")))
    return metrics | {"verbatim": float(answer == expected)}
