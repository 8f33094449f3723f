"""Which tasks a model supports, and the error for one that it does not."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_serve.errors import BadRequest

_DECODER_TASKS = ("completions", "chat", "answer", "choose", "reason", "summarize", "likelihoods")
_TOKENIZING = ("tokenize", "detokenize")
_ON_TOKEN_IDS = ("completions", "likelihoods", "embeddings")
_SPAN = ("span", "fine-tuned on SQuAD, or a GPT or Llama")
_HEADS = {  # The head that an encoder needs, and where to find one.
    "classify": ("classify", "fine-tuned on labelled texts"),
    "rerank": ("classify", "a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2"),
    "entities": ("tag", "fine-tuned for token classification, such as dslim/bert-base-NER"),
    "fill-mask": ("mask", "pre-trained and not yet fine-tuned, such as google-bert/bert-base-uncased"),
    "answer": _SPAN,
    "answers": _SPAN,
}


def served_tasks(config: ModelConfig, tokenizer: Tokenizer | None) -> list[str]:
    """By the names of their routes."""
    if tokenizer is None:
        return [task for task in supported_tasks(config) if task in _ON_TOKEN_IDS]
    return [task for task in supported_tasks(config) if task != "chat" or tokenizer.chat_template]


def supported_tasks(config: ModelConfig) -> list[str]:
    """Those that the weights allow. A task that lacks its tokenizer or chat template says so itself."""
    if config.generates:
        return [*_DECODER_TASKS, *_TOKENIZING]
    with_head = [task for task, (head, _) in _HEADS.items() if head in config.tasks]
    return [*(task for task in with_head if task != "rerank" or len(config.labels) == 1), "embeddings", *_TOKENIZING]


def require_task(config: ModelConfig, task: str) -> None:
    if task in (served := supported_tasks(config)):
        return
    if config.generates:
        instead = {"classify": ", or weigh the labels with choose", "answers": ", or use answer"}.get(task, "")
        instead = ", or a decoder that sentence-transformers saved" if task == "embeddings" else instead
        cause = f"this model is a decoder, which writes text, and {task} needs an encoder. Serve a BERT model{instead}."
    elif not config.is_encoder:
        cause = "this decoder was saved by sentence-transformers to give embeddings, and has no other head."
    elif task == "rerank" and "classify" in served:
        cause = f"this model has {len(config.labels)} labels, and a ranking needs one score. Use classify."
    elif task in _HEADS:
        head, origin = _HEADS[task]
        cause = f"this encoder has no {head} head. Serve one that is {origin}."
    else:
        cause = "this model is an encoder, which reads text and cannot write it. Serve a GPT or Llama model."
    raise BadRequest(f"{task}: {cause} This one serves {', '.join(served)}.")
