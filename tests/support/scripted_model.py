"""A chat model whose next token depends only on the last, so that a test knows its every reply.

It thinks THOUGHT unless its template's `enable_thinking` is false, and then says ANSWER. Under a grammar it picks
at random, and ends as soon as it may.
"""

import tokenizers
import torch

from mtnlg.text.tokenizer import Tokenizer
from support import tiny

THOUGHT, ANSWER = "Let me see.", "Hello there, friend."
CONTEXT = 1024

_SCRIPT = ["<|reply|>", "<think>", "Let me", " see.", "</think>", "Hello", " there,", " friend.", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}<|reply|>{% endif %}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<|reply|>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def save_scripted_model(folder):
    tiny.tokenizer().save(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|im_start|>", _SCRIPT[0], _SCRIPT[-1]])
    backend.add_tokens(_SCRIPT[1:-1])
    ids = list(map(backend.token_to_id, _SCRIPT))
    sizes = {"vocab_size": backend.get_vocab_size(), "max_position_embeddings": CONTEXT, "tie_word_embeddings": False}
    model = tiny.save_hf_model(folder, "llama", eos_token_id=ids[-1], **sizes)
    embedding, head, steps = model.model.embed_tokens.weight, model.lm_head.weight, len(ids) - 1
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        # A dimension for each step of the script, and one that every token has, which votes for the end.
        embedding[:, : steps + 1], head[:, : steps + 1] = 0, 0
        embedding[:, steps], head[ids[-1], steps] = 1, 10
        embedding[ids[:-1], range(steps)], head[ids[1:], range(steps)] = 1, 30
    model.save_pretrained(folder)
    Tokenizer(backend, {"chat_template": _TEMPLATE, "eos_token": _SCRIPT[-1]}).save(folder)
    return folder
