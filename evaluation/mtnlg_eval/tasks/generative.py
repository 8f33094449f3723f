"""Generative tasks: question answering and summarization."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from statistics import fmean
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg_data.bert.metrics import squad_metrics
from mtnlg_data.tables import Row
from mtnlg_eval.model import MtnlgLM
from mtnlg_eval.statistics import stderr
from mtnlg_eval.tasks.base import Data, Item, Options, Task
from mtnlg_eval.tasks.shots import without_item
from mtnlg_serve.errors import BadRequest

_ANSWER_TOKENS = 32


class _GenerativeEvaluator(ABC):
    protocol: str

    def __init__(self, task: Task, data: Data, options: Options, model: MtnlgLM) -> None:
        self._rows, self._model, self.total = data.rows, model, len(data.rows)
        pool = data.rows if data.shots is None else data.shots
        self.items = []
        for index in options.sample(self.total):
            row, rng = data.rows[index], random.Random(f"{options.seed} {index}")
            sampled = [pool[at] for at in rng.sample(range(len(pool)), options.shots)]
            shots = without_item(row, sampled, pool, lambda each: self._request(each, []))
            self.items.append(Item(index, self._request(row, shots)))

    @abstractmethod
    def _request(self, row: Row, shots: list[Row]) -> Row: ...

    def summarize(self, records: list[Row]) -> tuple[dict[str, float | None], Row]:
        results: dict[str, float | None] = {}
        for metric in records[0]["metrics"]:
            values = [record["metrics"][metric] for record in records]
            results |= {metric: fmean(values), f"{metric}_stderr": stderr(values)}
        short = sum("dropped_shots" in record for record in records)
        return results, {"caveats": [f"{short:,} of the items had no room for all of their shots"] if short else []}

    def _run_task(self, task: str, requests: list[Row]) -> list[Row]:
        """A request that does not fit the model's context loses examples, from the first on."""
        try:
            return self._model.engine.run_task(task, requests)
        except BadRequest as error:
            if error.field != "examples" or not any(request["examples"] for request in requests):
                raise
        if len(requests) > 1:
            return [reply for request in requests for reply in self._run_task(task, [request])]
        (reply,) = self._run_task(task, [requests[0] | {"examples": requests[0]["examples"][1:]}])
        return [reply | {"dropped_shots": reply.get("dropped_shots", 0) + 1}]


class AnswerEvaluator(_GenerativeEvaluator):
    def __init__(self, task: Task, data: Data, options: Options, model: MtnlgLM) -> None:
        self._has_context = data.rows[0]["context"] is not None
        if model.engine.is_encoder and (options.shots or not self._has_context):
            raise MtnlgError("a BERT model picks a span of each question's context. Give contexts, and no --shots.")
        super().__init__(task, data, options, model)
        self.protocol = "the first line after 'Question: ... Answer:'"
        if model.engine.is_encoder:
            self.protocol = "the server's answer task: the best span of any window"
        elif self._has_context:
            self.protocol = "the server's answer task" + (", with its built-in examples" if not options.shots else "")
        self.protocol += "; SQuAD's metrics"

    def run_requests(self, requests: list[Any]) -> list[Row]:
        if self._model.engine.is_encoder:
            questions = [{key: request[key] for key in ("context", "question")} for request in requests]
            return list(self._run_task("answers", [{"questions": questions}])[0]["answers"])
        if self._has_context:
            return self._run_task("answer", requests)
        options = {"until": ["\n"], "max_gen_toks": min(_ANSWER_TOKENS, self._model.max_length // 2)}
        return [{"answer": text.strip()} for text in self._model.complete([(x["prompt"], options) for x in requests])]

    def score(self, item: Item, response: Row) -> Row:
        row = self._rows[item.id]
        expected = row["answers"]["text"]
        metrics = squad_metrics(response["answer"], expected)
        return {"id": item.id, "metrics": metrics, "question": row["question"], "expected": expected, **response}

    def _request(self, row: Row, shots: list[Row]) -> Row:
        solved = [
            {"context": x["context"], "question": x["question"], "answer": x["answers"]["text"][0]} for x in shots
        ]
        if self._has_context:
            return {"context": row["context"], "question": row["question"], "examples": solved}
        examples = "".join(f"Question: {each['question']}\nAnswer: {each['answer']}\n\n" for each in solved)
        return {"prompt": f"{examples}Question: {row['question']}\nAnswer:"}


class SummaryEvaluator(_GenerativeEvaluator):
    protocol = "the server's summarize task; rouge-score's F-measure, with stemming"

    def run_requests(self, requests: list[Any]) -> list[Row]:
        return self._run_task("summarize", requests)

    def score(self, item: Item, response: Row) -> Row:
        from rouge_score.rouge_scorer import RougeScorer

        expected = self._rows[item.id]["highlights"]
        scores = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score(expected, response["summary"])
        metrics = {name: float(score.fmeasure) for name, score in scores.items()}
        return {"id": item.id, "metrics": metrics, "expected": expected, **response}

    def _request(self, row: Row, shots: list[Row]) -> Row:
        return {"text": row["article"], "examples": [{"text": x["article"], "summary": x["highlights"]} for x in shots]}
