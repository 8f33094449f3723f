"""Tasks that an encoder's classifier answers."""

from __future__ import annotations

from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg_data.bert.labelled import Example, Labelled
from mtnlg_data.bert.metrics import label_metrics, usual_metrics
from mtnlg_data.tables import Row
from mtnlg_eval.model import MtnlgLM
from mtnlg_eval.statistics import stderr
from mtnlg_eval.tasks.base import Data, Item, Options, Task


class LabelEvaluator:
    def __init__(self, task: Task, data: Data, options: Options, model: MtnlgLM) -> None:
        self._engine, self._labels, self.total = model.engine, model.engine.labels, len(data.rows)
        if not self._labels:
            raise MtnlgError("the model has no classifier. Fine-tune a BERT model on this task with mtnlg-train.")
        examples = [Example(row["text"], row["pair"], row["label"]) for row in data.rows]
        labelled = Labelled(data.source, examples, classes=data.rows[0].get("classes", ()))
        # Whole numbers in a user's file, such as stars, may be scores as well as classes.
        if len(self._labels) == 1 and "pearson" not in task.metrics and task.hub:
            raise MtnlgError("the model gives a score, and this task needs a label. Use a model with two or more.")
        self._metrics = task.metrics
        self._targets = labelled.targets(self._labels)
        self.items = [Item(at, [data.rows[at]["text"], data.rows[at]["pair"]]) for at in options.sample(self.total)]
        self.protocol = "the server's classify task; GLUE's metrics"

    def run_requests(self, requests: list[Any]) -> list[Row]:
        texts, pairs = map(list, zip(*requests, strict=True))
        call = {"texts": texts, "second_texts": None if pairs[0] is None else pairs, "truncate": True}
        return list(self._engine.run_task("classify", [call])[0]["results"])

    def score(self, item: Item, response: Row) -> Row:
        record = {"id": item.id, "expected": self._targets[item.id], "logits": response["logits"]}
        if len(self._labels) > 1:
            record |= {"choice": response["index"], "metrics": {"acc": float(response["index"] == record["expected"])}}
        return record | ({"dropped_tokens": response["dropped_tokens"]} if response["dropped_tokens"] else {})

    def summarize(self, records: list[Row]) -> tuple[dict[str, float | None], Row]:
        given = [record.get("choice", record["logits"][0]) for record in records]
        results: dict[str, float | None] = {}
        for name, value in label_metrics(given, [record["expected"] for record in records], len(self._labels)).items():
            error = stderr([record["metrics"][name] for record in records]) if name == "acc" else None
            results |= {name: value, f"{name}_stderr": error}
        cut = sum("dropped_tokens" in record for record in records)
        caveats = [f"{cut:,} of the items lost their end to fit the model"] if cut else []
        shown = self._metrics if results.keys() >= set(self._metrics) else usual_metrics(len(self._labels))
        return results, {"metrics": list(shown), "labels": list(self._labels), "caveats": caveats}
