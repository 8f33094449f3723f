"""Other people's scores, to show beside ours. Only figures confirmed in a source are here."""

from __future__ import annotations

from mtnlg_data.tables import Row

# The MT-NLG paper, by task, metric and setting. Its protocol is an adapted harness.
_MT_NLG = {
    ("lambada", "acc", "zero"): 0.766,
    ("boolq", "acc", "zero"): 0.782,
    ("race-h", "acc", "few"): 0.479,
    ("piqa", "acc_norm", "zero"): 0.820,
    ("hellaswag", "acc_norm", "zero"): 0.802,
    ("hellaswag", "acc_norm", "one"): 0.802,
    ("hellaswag", "acc_norm", "few"): 0.824,
    ("winogrande", "acc", "zero"): 0.730,
}
# The harness's own runs of GPT-2, with no shots.
_GPT2 = {
    ("lambada", "acc"): 0.3256,
    ("lambada", "perplexity"): 40.06,
    ("piqa", "acc"): 0.6289,
    ("piqa", "acc_norm"): 0.6251,
    ("hellaswag", "acc"): 0.2892,
    ("hellaswag", "acc_norm"): 0.3114,
    ("winogrande", "acc"): 0.5162,
    ("wikitext", "word_perplexity"): 37.37,
    ("wikitext", "bits_per_byte"): 0.9769,
}
_MEGATRON = {("wikitext-megatron", "word_perplexity"): 10.81}


def published(task: str, metric: str, shots: int) -> Row:
    """Each model's figure, or None."""
    return {
        "GPT-2 124M": None if shots else _GPT2.get((task, metric)),
        "Megatron 8.3B": _MEGATRON.get((task, metric)),
        "MT-NLG 530B": _MT_NLG.get((task, metric, {0: "zero", 1: "one"}.get(shots, "few"))),
    }
