"""Tasks that lm-evaluation-harness defines. It writes the prompts, samples the shots and scores the answers."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import lm_eval.tasks
from lm_eval.api.samplers import FirstNSampler
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from mtnlg_data.tables import Row
from mtnlg_eval.statistics import ratio_stderr, stderr
from mtnlg_eval.tasks.base import Data, Item, Options, Task
from mtnlg_eval.tasks.shots import without_item

if TYPE_CHECKING:
    from mtnlg_eval.model import MtnlgLM


def read_definition(task: Task) -> dict[str, Any]:
    if isinstance(task.definition, str):
        return load_yaml(Path(lm_eval.tasks.__file__).parent / task.definition)
    return {"task": task.name, **task.definition}


def harness_task(task: Task, data: Data, options: Options) -> ConfigurableTask:
    """The harness's own task, with nothing changed but where its rows come from."""
    definition = read_definition(task)
    splits, has_test_split = {"test": _dataset(data.rows)}, bool(definition.get("test_split"))
    # Only if its shots' split is named like its test split does the harness keep an item out of its own shots.
    definition |= {"test_split": "test", "validation_split": None, "training_split": None, "fewshot_split": "test"}
    if data.shots is not None:
        splits["train"] = _dataset(data.shots)
        definition |= {"training_split": "train", "fewshot_split": None}
        if not has_test_split:  # Keeps the harness's shots, which depend on this.
            definition |= {"test_split": None, "validation_split": "test"}
    definition |= {"custom_dataset": lambda **_: splits, "num_fewshot": options.shots if task.takes_shots else 0}
    logging.getLogger("lm_eval.api.task").setLevel(logging.ERROR)  # Its notices are for those who write tasks.
    datasets.disable_progress_bars()
    built = ConfigurableTask(config=definition)
    built.set_fewshot_seed(options.seed)
    return built


class HarnessEvaluator:
    def __init__(self, task: Task, data: Data, options: Options, model: MtnlgLM) -> None:
        self._task, self._model = harness_task(task, data, options), model
        self._docs, config = self._task.task_docs, self._task.config
        self._rolling = config.output_type == "loglikelihood_rolling"
        name = config.metadata.get("protocol") or f"{config.task} version {config.metadata['version']}"
        self.protocol = f"lm-evaluation-harness {lm_eval.__version__}, {name}"
        self.total = len(self._docs)
        indices = options.sample(self.total)
        shots = self._sample_shots(indices) if config.num_fewshot else {}
        self.items = [Item(index, self._request(self._docs[index], shots.get(index, []))) for index in indices]

    def run_requests(self, requests: list[Any]) -> list[Row]:
        if self._rolling:
            scores = iter(self._model.score_documents([text for ((text,),) in requests]))
        else:
            scores = iter(self._model.score_pairs([pair for pairs in requests for pair in pairs]))
        responses = []
        for request in requests:
            own = [next(scores) for _ in request]
            responses.append(
                {
                    "loglikelihoods": [score.logprob for score in own],
                    "greedy": [score.greedy for score in own],
                    "tokens": sum(score.tokens for score in own),
                    "truncated": max(score.truncated for score in own),
                }
            )
        return responses

    def score(self, item: Item, response: Row) -> Row:
        doc, scores = self._docs[item.id], response["loglikelihoods"]
        results = scores if self._rolling else list(zip(scores, response["greedy"], strict=True))
        record = {"id": item.id, "metrics": self._task.process_results(doc, results), **response}
        if self._rolling:
            return record
        record["requests"] = item.request
        if self._task.config.output_type == "multiple_choice":
            if "acc_norm" in record["metrics"]:
                choices = zip(scores, self._task.doc_to_choice(doc), strict=True)
                normalized = [score / len(choice) if choice else -math.inf for score, choice in choices]
                record["choice_norm"] = normalized.index(max(normalized))
            record["choice"] = scores.index(max(scores))
        return record

    def summarize(self, records: list[Row]) -> tuple[dict[str, float | None], Row]:
        results: dict[str, float | None] = {}
        for metric, aggregate in self._task.aggregation().items():
            values = [record["metrics"][metric] for record in records]
            try:
                results[metric] = score = float(aggregate(values))
            except OverflowError:  # The perplexity of a model that has diverged.
                results[metric] = results[f"{metric}_stderr"] = None
                continue
            error = ratio_stderr(values) if self._rolling else stderr(values)
            if error is not None and metric.endswith("perplexity"):
                error *= score  # To first order, as the score is the exponential of that mean.
            elif error is not None and metric == "bits_per_byte":
                error /= math.log(2)
            results[f"{metric}_stderr"] = error
        facts: Row = {
            "tokens": sum(record["tokens"] for record in records),
            "truncated": sum(record["truncated"] > 0 for record in records),
        }
        if self._rolling:
            words, context = sum(record["metrics"]["word_perplexity"][1] for record in records), self._model.max_length
            facts |= {"unit": "word", "words": words, "window": context, "stride": context}
        elif "perplexity" in results:
            facts["unit"] = "last word"
        return results, facts

    def _sample_shots(self, indices: list[int]) -> dict[int, list[Row]]:
        """The harness samples for every item in order, so that an item in a sample has the shots of a whole run."""
        sampler, config = self._task.sampler, self._task.config
        shows_item = self._task.fewshot_cfg.split == config.test_split  # As the harness decides it.
        sampled = [sampler.sample(config.num_fewshot, doc if shows_item else None) for doc in self._docs]
        return {
            index: without_item(self._docs[index], sampled[index], sampler.df, self._question_key) for index in indices
        }

    def _question_key(self, doc: Row) -> object:
        choices = self._task.doc_to_choice(doc) if self._task.config.doc_to_choice else []
        return self._task.doc_to_text(doc), sorted(choices)

    def _request(self, doc: Row, shots: list[Row]) -> list[tuple[str, ...]]:
        self._task.sampler = FirstNSampler(shots)
        context = self._task.fewshot_context(doc, len(shots))
        built = self._task.construct_requests(doc=doc, ctx=context)
        return [instance.args for instance in (built if isinstance(built, list) else [built])]


def _dataset(rows: Sequence[Row]) -> datasets.Dataset:
    return rows if isinstance(rows, datasets.Dataset) else datasets.Dataset.from_list(list(rows))
