"""A tiny BERT with every head, and what transformers makes of it."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import tiny

LABELS = ["no", "<b>maybe</b>", "yes"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
CONTEXT, POOLED_TOKENS = 80, 60
_MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens")


class Bert:
    def __init__(self, folder):
        self.folder, self.models, tensors = folder, {}, {}
        for head in ("ForMaskedLM", "ForQuestionAnswering", "ForSequenceClassification"):
            self.models[head] = tiny.save_hf_bert(
                folder, head, id2label=dict(enumerate(LABELS)) if "Seq" in head else None
            )
            tensors |= load_file(folder / "model.safetensors")  # One seed gives them all the same body.
        save_file(tensors, folder / "model.safetensors")
        kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        files = {
            "modules.json": [{"type": f"sentence_transformers.models.{x}", "path": path} for x, path in kinds.items()],
            "sentence_bert_config.json": {"max_seq_length": POOLED_TOKENS},
            "1_Pooling/config.json": {f"pooling_mode_{mode}": True for mode in _MODES},
        }
        (folder / "1_Pooling").mkdir()
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def inputs(self, *texts, limit=CONTEXT):
        return self.tokenizer(*texts, truncation=True, max_length=limit, padding=True, return_tensors="pt")

    @torch.no_grad()
    def logits(self, *texts):
        return self.models["ForSequenceClassification"](**self.inputs(*texts)).logits.numpy()

    @torch.no_grad()
    def masks(self, text):
        """The logprobs at each."""
        inputs = self.inputs(text)
        logits = self.models["ForMaskedLM"](**inputs).logits
        return logits[inputs.input_ids == self.tokenizer.mask_token_id].log_softmax(-1)

    @torch.no_grad()
    def embedding(self, text, dimensions=None):
        (states,) = self.models["ForMaskedLM"].bert(**self.inputs(text, limit=POOLED_TOKENS)).last_hidden_state
        joined = torch.cat([states[0], states.amax(0), states.mean(0), states.sum(0) / len(states) ** 0.5])
        return torch.nn.functional.normalize(joined[:dimensions], dim=0).numpy()

    @torch.no_grad()
    def answer(self, context, question):
        """The best of all spans of up to 30 tokens, in windows that overlap by half."""
        asked, known = (
            self.tokenizer(x, add_special_tokens=False, return_offsets_mapping=True) for x in (question, context)
        )
        opening = [self.tokenizer.cls_token_id, *asked.input_ids, self.tokenizer.sep_token_id]
        room, start, spans = CONTEXT - 1 - len(opening), 0, []
        while True:
            ids, offsets = known.input_ids[start : start + room], known.offset_mapping[start : start + room]
            segments = torch.tensor([[0] * len(opening) + [1] * (len(ids) + 1)])
            found = self.models["ForQuestionAnswering"](
                torch.tensor([opening + ids + opening[-1:]]), token_type_ids=segments
            )
            firsts, lasts = (logits[0, len(opening) :].tolist() for logits in (found.start_logits, found.end_logits))
            for first in range(len(ids)):
                for last in range(first, min(first + 30, len(ids))):
                    spans.append((firsts[first] + lasts[last], offsets[first][0], offsets[last][1]))
            if start + room >= len(known.input_ids):
                _, start, end = max(spans)
                return {"answer": context[start:end], "start": start, "end": end}
            start += room - room // 2


def save_roberta(folder, head, **fields):
    """With a byte-level vocabulary in the files of the first RoBERTa, which leave all else to the tokenizer's class."""
    model = tiny.save_hf_bert(folder, head, "roberta", **{"type_vocab_size": 1} | fields)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    vocabulary = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    vocabulary.train_from_iterator([tiny.TEXT[:50_000]], 401, special_tokens=special, show_progress=False)
    vocabulary.save_model(str(folder))
    return model


@torch.no_grad()
def save_tagger(folder, kind, tags=TAGS):
    """With no biases and weak layers. Otherwise a random model gives every token the same label."""
    model = (tiny.save_hf_bert if kind == "bert" else save_roberta)(
        folder, "ForTokenClassification", id2label=dict(enumerate(tags))
    )
    for name, parameter in model.named_parameters():
        parameter *= 0 if name.endswith("bias") else 0.3 if ".dense." in name else 1
    model.save_pretrained(folder)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
