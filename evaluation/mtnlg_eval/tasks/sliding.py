"""Megatron's WikiText perplexity: one window slides over the whole file."""

from __future__ import annotations

from typing import Any

from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

from mtnlg.errors import MtnlgError
from mtnlg_data.tables import Row
from mtnlg_eval.model import MtnlgLM
from mtnlg_eval.response_cache import json_hash
from mtnlg_eval.statistics import perplexity, ratio_stderr
from mtnlg_eval.tasks.base import Data, Item, Options, Task

_MEGATRON_STRIDE = 32


class SlidingEvaluator:
    """An item is a window. The first scores all of its tokens, and each later one only those that it adds."""

    def __init__(self, task: Task, data: Data, options: Options, model: MtnlgLM) -> None:
        self._model, self._window = model, model.max_length
        self._stride = options.stride or min(_MEGATRON_STRIDE, self._window)
        if self._stride > self._window:
            raise MtnlgError(f"A stride of {self._stride} would skip tokens. Use --stride {self._window} or less.")
        text = "".join(row["text"] or " \n" for row in data.rows)  # The hub's copy empties the blank lines.
        self._words = len(text.strip().split(" ")) - 1
        (self._tokens,) = model.encode([wikitext_detokenizer({"page": text})], add_special=False)
        if self._words < 1 or len(self._tokens) < 2:
            raise MtnlgError(f"{data.source} has too little text. Get it again.")
        self.protocol = f"Megatron-LM's sliding window of {self._window} tokens, stride {self._stride}"
        starts = range(0, max(len(self._tokens) - 1 - self._window, 0) + self._stride, self._stride)
        self.total, named = len(starts), [json_hash(self._tokens), self._stride]
        self.items = [Item(index, [starts[index], *named]) for index in options.sample(self.total)]

    def run_requests(self, requests: list[Any]) -> list[Row]:
        pairs = []
        for start, *_ in requests:
            tokens, known = self._tokens[start : start + self._window + 1], self._window + 1 - self._stride
            pairs.append((tokens[:known], tokens[known:]) if start else (tokens[:1], tokens[1:]))
        scores = self._model.score_tokens(pairs)
        return [{"loglikelihoods": [score.logprob], "tokens": score.tokens} for score in scores]

    def score(self, item: Item, response: Row) -> Row:
        return {"id": item.id, **response}

    def summarize(self, records: list[Row]) -> tuple[dict[str, float | None], Row]:
        pairs = [(-record["loglikelihoods"][0], record["tokens"]) for record in records]
        tokens = sum(count for _, count in pairs)
        loss, error = sum(loss for loss, _ in pairs) / tokens, ratio_stderr(pairs)
        results: dict[str, float | None] = {}
        for unit, scale in (("word", (len(self._tokens) - 1) / self._words), ("token", 1.0)):
            name = f"{unit}_perplexity"
            results[name], results[f"{name}_stderr"] = perplexity(loss * scale, error and error * scale)
        caveats = [f"Megatron's stride is {_MEGATRON_STRIDE}"] if self._stride != _MEGATRON_STRIDE else []
        facts = {"unit": "word", "words": self._words, "window": self._window, "stride": self._stride}
        return results, facts | {"tokens": tokens, "caveats": caveats}
