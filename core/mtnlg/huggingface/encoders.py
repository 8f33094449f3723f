"""What encoder families share in config.json: the task heads and their labels."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError

# The first class with all of a model's tasks is the one that we write.
_TASKS_OF_CLASS: dict[str, tuple[str, ...]] = {
    "Model": (),
    "ForMaskedLM": ("mask",),
    "ForNextSentencePrediction": ("pair",),
    "ForPreTraining": ("mask", "pair"),
    "ForQuestionAnswering": ("span",),
    "ForSequenceClassification": ("classify",),
    "ForTokenClassification": ("tag",),
}
_TASK_OF_MODULE = {
    "cls.predictions": "mask",
    "vocab_transform": "mask",
    "lm_head": "mask",
    "cls.seq_relationship": "pair",
    "qa_outputs": "span",
}


def model_type(config: ModelConfig) -> str:
    if config.pad_id is not None:
        return "mpnet" if config.relative_bias else "roberta"
    return "megatron-bert" if not config.post_norm else "bert" if config.segments else "distilbert"


def read_encoder(unread: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Pop an encoder's own fields from `unread`. `keys` name the stored tensors, often more than its class uses."""
    if unread.get("is_decoder") or unread.get("is_causal"):
        raise MtnlgError("is_decoder makes BERT's attention causal, which is not supported. Use another model.")
    if (positions := unread.pop("position_embedding_type", None) or "absolute") != "absolute":
        raise MtnlgError(f"position_embedding_type {positions!r} is not supported. Use a model with absolute ones.")
    tasks = {task for module, task in _TASK_OF_MODULE.items() if any(key.startswith(f"{module}.") for key in keys)}
    has_classifier = any(key.startswith("classifier.") for key in keys)
    # sentence-transformers saves the base model alone, at times with the config of one that had a head.
    if tasks or has_classifier or not any(key.startswith("embeddings.") for key in keys):
        tasks.update(_declared_tasks(unread.get("architectures") or [], has_classifier))
    ours: dict[str, Any] = {"tasks": tuple(tasks)}
    if "tag" in tasks:  # Older versions saved a pooler with it, which that class does not have.
        ours["labels"] = _labels(unread)
    elif any("pooler.dense." in key for key in keys):
        ours["pooler"] = "tanh"
    if "classify" in tasks:
        ours |= {"labels": _labels(unread), "multi_label": unread.get("problem_type") == "multi_label_classification"}
        if unread.get("problem_type") == "regression" and len(ours["labels"]) > 1:
            raise MtnlgError("problem_type 'regression' with several labels is not supported. Use a model with one.")
    return ours


def write_encoder(config: ModelConfig, class_prefix: str) -> dict[str, Any]:
    suffix = next((name for name, tasks in _TASKS_OF_CLASS.items() if set(config.tasks) <= set(tasks)), None)
    if suffix is None:
        raise MtnlgError(
            f"No class of transformers has the tasks {', '.join(config.tasks)}. Keep it in mtnlg's format."
        )
    fields: dict[str, Any] = {"architectures": [class_prefix + suffix]}
    if config.labels:
        fields["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
        fields["label2id"] = {label: index for index, label in enumerate(config.labels)}
    # Unless told, their pipeline takes the sigmoid of a score.
    if config.multi_label or (len(config.labels) == 1 and "classify" in config.tasks):
        fields["problem_type"] = "multi_label_classification" if config.multi_label else "regression"
    return fields


def _declared_tasks(classes: Any, has_classifier: bool) -> tuple[str, ...]:
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    tasks = _TASKS_OF_CLASS.get(re.sub(".*(Bert|Roberta|MPNet)", "", name))
    # The heads for texts, for tokens and for choices are all stored as "classifier".
    if tasks is None and (has_classifier or name.endswith(("TokenClassification", "MultipleChoice"))):
        raise MtnlgError(
            f"the head of {name or 'a model with no architectures field'} is not supported. "
            f"Use a model whose class ends in {', '.join(_TASKS_OF_CLASS)}."
        )
    return (*(tasks or ()), *["classify"] * (has_classifier and tasks != ("tag",)))


def _labels(unread: dict[str, Any]) -> list[Any]:
    named = unread.get("id2label")
    if not named:
        count = unread.get("num_labels", unread.get("_num_labels", 2))
        if not isinstance(count, int) or not 0 < count <= 10**6:
            raise MtnlgError(f"num_labels holds {count!r}. Give the number of labels.")
        return [f"LABEL_{index}" for index in range(count)]
    by_number = {str(index): label for index, label in named.items()} if isinstance(named, dict) else {}
    if by_number.keys() != set(map(str, range(len(by_number) or 1))):
        raise MtnlgError('id2label must name each label by its number, as in {"0": "no", "1": "yes"}.')
    return [str(by_number[str(index)]) for index in range(len(by_number))]
