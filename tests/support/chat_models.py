"""A tiny random chat model, with ChatML's tokens and some embedding rows that no token uses.

Also templates in each form of tool calls, and a chat whose reply the test dictates.
"""

import functools
import random
from types import SimpleNamespace

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper

from mtnlg.config import ModelConfig
from mtnlg.text.reply_forms import MARKERS
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_serve.engine.messages import EngineOutput
from mtnlg_serve.engine.sampling.grammar import _Vocabulary
from mtnlg_serve.engine.sampling.grammar_sandbox import compile_grammar
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.openai.chat import ChatHandler
from mtnlg_serve.frontend.output_processor import OutputProcessor
from support import tiny

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
START, END = 301, 302


def _template(call, calls="EACH", check="", top="", thought="", cue=""):
    each = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return (
        top + "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}" + check + "<|im_start|>{{ m.role + '\\n' }}" + thought + "{{ m.content }}"
        "{% if m.tool_calls %}" + calls.replace("EACH", each) + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}" + cue + "{% endif %}"
    )


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not so') }}{% endif %}"


_APART = "{{ '' if loop.first else '\\n' }}"
_HERMES = _APART + "<tool_call>\n{{ f | tojson }}\n</tool_call>"
_SHORT_IDS = _refuse("m.role == 'tool' and m.tool_call_id | length != 9") + _refuse(
    "m.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool')"
    " or m.role == 'system' and not loop.first"
    " or m.role == 'assistant' and not m.content and not m.tool_calls"
)
FORM_TEMPLATES = {
    "hermes": _template(_HERMES),
    "qwen-xml": _template(
        _APART + "<tool_call>\n<function={{ f.name }}>\n{% for key, x in f.arguments | items %}<parameter={{ key }}>\n"
        "{{ x | tojson if x is mapping or x is sequence and x is not string else x }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>"
    ),
    "llama3": _template(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        check=_refuse("m.tool_calls and m.tool_calls | length > 1"),
    ),
    "mistral-list": _template(
        "{{ '' if loop.first else ', ' }}{{ dict(f, id=c.id) | tojson }}", "[TOOL_CALLS] [EACH]", _SHORT_IDS
    ),
    "mistral": _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", check=_SHORT_IDS),
    "mistral-call-id": _template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}", check=_SHORT_IDS
    ),
}
_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_EFFORT = "{% if reasoning_effort %}Effort: {{ reasoning_effort }}{% endif %}{{ note }}"
_CUE = "{% if enable_thinking is false %}<think></think>{% else %}OPENING{% endif %}"
MODEL_OPENS = _template(_HERMES, top=_EFFORT, thought=_THOUGHT, cue=_CUE.replace("OPENING", ""))
PROMPT_OPENS = _template(_HERMES, top=_EFFORT, thought=_THOUGHT, cue=_CUE.replace("OPENING", "<think>\n"))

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


def save_chat_model(folder, template=CHATML, context=2048, markers=()):
    """`markers`, at most four, are special tokens from `END + 1` on."""
    tiny.save_hf_model(folder, "llama", vocab_size=307, eos_token_id=END, max_position_embeddings=context)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *markers])
    Tokenizer(backend, {"chat_template": template, "eos_token": "<|im_end|>"}).save(folder)
    return folder


@functools.cache
def byte_tokenizer(template, markers="text"):
    """Its `markers`, such as `<tool_call>`, are plain `text`, `added` tokens or `special` ones."""
    backend = tokenizers.Tokenizer.from_str(Tokenizer.train_bpe([], 257).serialize()[0])
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *sorted(MARKERS) * (markers == "special")])
    backend.add_tokens(sorted(MARKERS) * (markers == "added"))
    return Tokenizer(backend, {"chat_template": template, "eos_token": "<|im_end|>"})


@functools.cache
def _front_end(tokenizer):
    config = ModelConfig(family="gpt", layers=1, hidden=8, heads=1, context=99_999, vocab=tokenizer.vocab_size)
    vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, tokenizer.vocab_size)))
    return InputProcessor(config, tokenizer, config.context), vocabulary


class ScriptedChat:
    """A request that passes through the real front end and the real grammar, with the test in the model's place."""

    def __init__(self, tokenizer, **body):
        self.tokenizer, (self.input_processor, self._vocabulary) = tokenizer, _front_end(tokenizer)
        self._token_bytes = TokenBytes(tokenizer)
        self._handler = ChatHandler({"messages": user("Hi")} | body, "tiny", self._token_bytes)
        (self._request,) = self._handler.requests(self.input_processor)
        self.prompt, self.prompt_text = self._request.prompt, tokenizer.decode(self._request.prompt)
        self.syntax = self._handler._syntax

    @functools.cached_property
    def _matcher(self):
        matcher = compile_grammar(self._vocabulary, self._request.grammar)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, text):
        matcher = self._matcher.deep_copy()
        for token in self.tokenizer.encode(text):
            if matcher.is_stopped() or not (matcher.compute_logit_bias()[token] and matcher.consume_token(token)):
                return False
        return matcher.is_accepting()

    def samples(self, count):
        """Replies of a random model that likes to close what it has opened."""
        rng, size = random.Random(0), self.tokenizer.vocab_size
        liked = {size, *self.tokenizer.encode('"}],\n</parameter>@.')}
        for _ in range(count):
            matcher, tokens = self._matcher.deep_copy(), []
            while not matcher.is_stopped():
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()[: size + 1]) if bias]
                (token,) = rng.choices(allowed, [40 if token in liked else 1 for token in allowed])
                matcher.consume_token(token)
                tokens += [token] * (token < size)
                assert not matcher.is_error() and len(tokens) < 3000, self.tokenizer.decode(tokens)
            yield self.read(tokens)

    def read(self, reply, step=1, limit=None, stop=None):
        """The message, if the model writes `reply` in outputs of `step` tokens and is cut after `limit`."""
        tokens = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        tokens, ending = ([*tokens, self.tokenizer.eos_id], "stop") if limit is None else (tokens[:limit], "length")
        handler, request = self._handler, self._request
        handler._parsers.clear()  # Building the request anew for each of a thousand cuts would be slow.
        if stop:
            request = request.model_copy(update={"sampling": request.sampling.model_copy(update={"stop": [stop]})})
        outputs = OutputProcessor([request], self._token_bytes)
        message, ids = SimpleNamespace(content="", reasoning="", calls=[]), []
        for start in range(0, len(tokens), step):
            reason = ending if start + step >= len(tokens) else None
            if chunk := outputs.process(EngineOutput(request.id, 0, tokens[start : start + step], [], [], reason)):
                delta = handler.message_delta(chunk)
                message.content += delta.content
                message.reasoning += delta.reasoning
                message.finish_reason = delta.finish_reason
                for part in delta.tool_calls:
                    ids += [part.id] * bool(part.id)
                    message.calls += [(part.name, "")] * bool(part.id)
                    name, arguments = message.calls[part.number]
                    message.calls[part.number] = name, arguments + part.arguments
        message.reasoning_tokens, message.id_lengths = handler.reasoning_tokens, set(map(len, ids))
        return message
