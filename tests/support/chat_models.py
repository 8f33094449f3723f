"""A tiny random chat model, with ChatML's tokens and some embedding rows that no token uses."""

import tokenizers

from mtnlg.text.tokenizer import Tokenizer
from support import tiny

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
START, END = 301, 302

POINT = {
    "type": "object",
    "properties": {
        "label": {"type": "string", "maxLength": 6},
        "x": {"type": "integer", "minimum": -5, "maximum": 120},
        "kind": {"enum": ["日本語🙂", "<|im_end|>", "</tool_call>", None]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["label", "x", "kind"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "plot", "description": "Draws a point.", "parameters": POINT}},
    {"type": "function", "function": {"name": "clear"}},
]


def user(text):
    return [{"role": "user", "content": text}]


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def save_chat_model(folder, template=CHATML, context=2048):
    tiny.save_hf_model(folder, "llama", vocab_size=307, eos_token_id=END, max_position_embeddings=context)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    Tokenizer(backend, {"chat_template": template, "eos_token": "<|im_end|>"}).save(folder)
    return folder
