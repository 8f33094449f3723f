"""Which tasks a model supports, and the error for one that it does not."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg_serve.errors import BadRequest

_DECODER_TASKS = ("completions", "chat", "answer", "choose", "reason", "summarize", "likelihoods")
_SPAN = ("span", "fine-tuned on SQuAD, or a GPT or Llama")
_HEADS = {  # The head that an encoder needs, and where to find one.
    "classify": ("classify", "fine-tuned on labelled texts"),
    "fill-mask": ("mask", "pre-trained and not yet fine-tuned, such as google-bert/bert-base-uncased"),
    "answer": _SPAN,
    "answers": _SPAN,
}


def supported_tasks(config: ModelConfig) -> list[str]:
    """By the names of their routes."""
    if not config.is_encoder:
        return [*_DECODER_TASKS, "tokenize"]
    return [*(task for task, (head, _) in _HEADS.items() if head in config.tasks), "embeddings", "tokenize"]


def require_task(config: ModelConfig, task: str) -> None:
    if task in (served := supported_tasks(config)):
        return
    if not config.is_encoder:
        instead = {"classify": ", or weigh the labels with choose", "answers": ", or use answer"}.get(task, "")
        cause = f"this model is a decoder, which writes text, and {task} needs an encoder. Serve a BERT model{instead}."
    elif task in _HEADS:
        head, origin = _HEADS[task]
        cause = f"this encoder has no {head} head. Serve one that is {origin}."
    else:
        cause = "this model is an encoder, which reads text and cannot write it. Serve a GPT or Llama model."
    raise BadRequest(f"{task}: {cause} This one serves {', '.join(served)}.")
