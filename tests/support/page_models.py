"""A tiny chat model for the page's tests. It is random, except that a few cues make it say set things."""

import itertools
import json

import tokenizers
import torch

from mtnlg.text.tokenizer import Tokenizer
from support import tiny

MARKUP = '<img src=x onerror="document.title=1"><b>&amp;</b>'
THOUGHT, ANSWER, SOLUTION = f"Hmm, {MARKUP}", "It is blue.", "Three fours make twelve, so the answer is 12."
# After the first token of a row, the model writes the others and ends.
_SCRIPTS = [
    ("(ponder)", "<think>", THOUGHT, "</think>", ANSWER),
    ("(name)", "Ada"),
    ("step by step.\n", SOLUTION),
    ("\nSo the answer is", " 12"),
]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    "{% if 'Ponder' in messages[-1].content %}(ponder){% elif 'Who mended' in messages[-1].content %}(name){% endif %}"
)


@torch.no_grad()
def save_scripted_model(folder, thinks=False):
    """It has a long context, and half of its tokens are markup."""
    tiny.tokenizer().save(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    backend.add_tokens([*(f"<img src={n}>" for n in range(300)), *(token for row in _SCRIPTS for token in row)])
    model = tiny.save_hf_model(folder, "llama", vocab_size=backend.get_vocab_size(), max_position_embeddings=200_000)
    rows = ([*map(backend.token_to_id, row), tiny.tokenizer().eos_id] for row in _SCRIPTS)
    steps = [pair for row in rows for pair in itertools.pairwise(row)]
    # Each step has a dimension of the residual stream to itself, which no layer writes to.
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    embedding[:, : len(steps)] = head[:, : len(steps)] = 0
    head[[token for step in steps for token in step]] = 0
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[: len(steps)] = layer.mlp.down_proj.weight[: len(steps)] = 0
    for dimension, (token, following) in enumerate(steps):
        embedding[token, dimension], head[following, dimension] = 1000, 10
    model.save_pretrained(folder)
    template = _TEMPLATE + "{# <think> #}" * thinks  # The server knows a reasoning model by its template.
    Tokenizer(backend, settings | {"chat_template": template}).save(folder)
    return folder
