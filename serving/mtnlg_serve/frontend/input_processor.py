"""Validates and tokenizes what a client sends, and builds the engine's requests from it."""

from __future__ import annotations

import itertools
import operator
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from mtnlg.config import ModelConfig
from mtnlg.errors import suggestion
from mtnlg.text.special_tokens import LiteralTokenizer
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_serve.engine.messages import EncoderInputs, Head, Request, SamplingParams
from mtnlg_serve.errors import BadRequest, as_bad_request, bad_field
from mtnlg_serve.frontend.capabilities import require_task
from mtnlg_serve.frontend.sampling_defaults import SamplingDefaults

if TYPE_CHECKING:
    from mtnlg.text.bert_inputs import Pair
    from mtnlg.text.chat_template import ChatTemplate

Prompt = str | Sequence[int]

_MAX_CHARACTERS_PER_TOKEN = 128
_NO_SAMPLING = SamplingParams()
_Model = TypeVar("_Model", bound=BaseModel)


def read_fields(model: type[_Model], body: Mapping[str, Any]) -> _Model:
    """Validates a request body. A null counts as an omitted field."""
    given, known = {field: value for field, value in body.items() if value is not None}, model.model_fields
    if (unknown := next((field[:100] for field in given if field not in known), None)) is not None:
        raise BadRequest(f"{unknown!r} is not a field of this API. {suggestion(unknown, known)}", unknown)
    return validate(model, given)


def validate(model: type[_Model], fields: Mapping[str, Any]) -> _Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise BadRequest.from_validation(error) from None


class InputProcessor:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer | None, context: int, is_server: bool = False) -> None:
        """With `is_server`, the size of a call is limited, since clients share the engine."""
        self.config, self._tokenizer, self.context, self.is_server = config, tokenizer, context, is_server
        tokenizer_eos = (tokenizer.eos_id,) if tokenizer and tokenizer.eos_id in range(config.vocab) else ()
        self._eos_ids = frozenset(token for token in (*config.eos_ids, *tokenizer_eos) if token is not None)
        self._defaults = SamplingDefaults(config)
        self._ids = itertools.count()
        self._template: ChatTemplate | None = None

    @property
    def is_chat_model(self) -> bool:
        return self._tokenizer is not None and bool(self._literal.settings.get("chat_template"))

    def generation(
        self,
        prompt: Prompt,
        sampling: SamplingParams,
        stream: bool = False,
        grammar: str | None = None,
        field: str = "prompt",
        model_defaults: bool = False,
    ) -> Request:
        """A `grammar` that holds any user input other than literal text must have passed `check_grammar`.

        With `model_defaults`, the options that `sampling` leaves unset come from the model's generation config.
        """
        require_task(self.config, "completions")
        if model_defaults:
            sampling = self._defaults.fill(sampling, constrained=grammar is not None)
        self._check_options(sampling)
        tokens = self._tokens(prompt, field, add_special=True) or self._start_tokens(field)
        room = self.context - len(tokens)
        if room < 0:
            raise bad_field(field, f"it has {len(tokens)} tokens, and {self.context_limit}. Shorten it.")
        max_tokens = room if sampling.max_tokens is None else sampling.max_tokens
        left_out = model_defaults and "max_tokens" not in sampling.model_fields_set
        if left_out and (limit := self._defaults.max_tokens(len(tokens))):
            max_tokens = min(limit, room)
        if max_tokens > room:
            raise bad_field(
                "max_tokens",
                f"{max_tokens} new tokens do not fit after a prompt of {len(tokens)}, as {self.context_limit}. "
                f"Ask for {room} or fewer, or shorten the prompt.",
            )
        if sampling.top_k >= self.config.vocab:
            sampling = sampling.model_copy(update={"top_k": 0})
        return Request(
            id=next(self._ids),
            prompt=tokens,
            sampling=sampling,
            max_tokens=max_tokens,
            seed=secrets.randbits(64) if sampling.seed is None else sampling.seed,
            stop_ids=frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else self._eos_ids),
            score_from=1 if sampling.prompt_logprobs else None,
            incremental=stream or bool(sampling.stop),
            grammar=grammar,
            rules=self._defaults.rules(len(tokens), constrained=grammar is not None) if model_defaults else None,
        )

    def scoring(
        self, context: Prompt, choices: Sequence[Prompt], field: str = "context", literal: bool = False
    ) -> Request:
        """Asks for the logprobs of each choice after `context`. With `literal`, special-token text stays text."""
        require_task(self.config, "likelihoods")
        if isinstance(choices, str) or not len(choices):
            raise bad_field("choices", "give a list of one or more texts or lists of token ids.")
        spaces = ""
        if isinstance(context, str) and all(isinstance(choice, str) for choice in choices):
            # A word's token starts with the space before it.
            context, spaces = context.rstrip(" "), context[len(context.rstrip(" ")) :]
        known = self._tokens(context, field, add_special=True, literal=literal)
        endings = [self._ending(context, known, spaces + x if isinstance(x, str) else x, literal) for x in choices]
        prompt = known or self._start_tokens(field)
        if not all(endings):
            raise bad_field("choices", f"number {endings.index([])} is empty. Give each at least one token.")
        if (longest := len(prompt) + max(map(len, endings))) > self.context:
            raise bad_field(
                field, f"with the longest choice it has {longest} tokens, and {self.context_limit}. Shorten it."
            )
        return self._prefill_request(prompt, endings=endings, score_from=len(prompt))

    def encoder_request(self, head: Head, pairs: Sequence[Pair], field: str, **options: int) -> Request:
        """The pairs must fit the context."""
        tokens = list(itertools.chain.from_iterable(pair.ids for pair in pairs))
        self.check_ids(tokens, field)
        texts = EncoderInputs(
            head=head,
            lengths=[len(pair.ids) for pair in pairs],
            boundaries=[pair.boundary for pair in pairs],
            mask_id=self._tokenizer.mask_id if self._tokenizer else None,
            **options,
        )
        return self._prefill_request(tokens, texts=texts)

    def tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise bad_field(field, "this model has no tokenizer. Put one in its folder.")
        return self._tokenizer

    def encode_literal(self, text: str, field: str) -> list[int]:
        """A prompt's tokens. Special-token text stays text."""
        return self._tokens(text, field, add_special=True, literal=True)

    def encode(self, text: str, field: str, add_special: bool) -> list[int]:
        """A text's tokens, with no limit on their number."""
        tokenizer = self.tokenizer(field)
        with as_bad_request(field):
            return tokenizer.encode(text, add_special)

    @property
    def start_id(self) -> int | None:
        """The tokenizer's token for the start of a document."""
        if self._tokenizer is None:
            return None
        return self._tokenizer.eos_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def encode_continuation(self, text: str, field: str) -> list[int]:
        """Like `encode_literal`, for a text that comes after other tokens."""
        return self._ending("A", self.encode_literal("A", field), text, literal=True)

    def token_starts(self, text: str, field: str) -> list[int]:
        literal = self._literal
        with as_bad_request(field):
            return literal.starts(text)

    def template(self, field: str) -> ChatTemplate:
        require_task(self.config, "chat")
        if not self.is_chat_model:
            raise bad_field(
                field,
                "this model has no chat template. Use completions, serve a chat model, "
                "or put a chat_template.jinja beside its tokenizer.",
            )
        if self._template is None:
            from mtnlg.text.chat_template import ChatTemplate  # Only chat pays for importing jinja2.

            with as_bad_request(field):
                self._template = ChatTemplate(self._literal.settings)
        return self._template

    def conversation(
        self, messages: list[Any], field: str, tools: list[Any] | None = None, reply_prefix: str = "", **options: Any
    ) -> list[int]:
        """The prompt for the assistant's next message, begun with `reply_prefix`. `options` are the template's."""
        template, literal = self.template(field), self._literal
        try:
            messages, tools, options = literal.hide([messages, tools, options])
        except RecursionError:
            raise bad_field(field, "the JSON in them is nested too deeply. Flatten it.") from None
        with as_bad_request(field):
            text = literal.reveal(template.render(messages, tools, **options)) + reply_prefix
        return self._tokens(text, field, add_special=False, literal=True)

    @cached_property
    def _literal(self) -> LiteralTokenizer:
        if self._tokenizer is None:
            raise BadRequest("This model has no tokenizer, so it takes only token ids. Put one in its folder.")
        return LiteralTokenizer(self._tokenizer)

    def _prefill_request(self, prompt: list[int], **fields: Any) -> Request:
        return Request(id=next(self._ids), prompt=prompt, sampling=_NO_SAMPLING, max_tokens=0, seed=0, **fields)

    def _ending(self, context: Prompt, known: list[int], choice: Prompt, literal: bool) -> list[int]:
        """The choice's tokens within the joined text, or tokenized alone if a token would cross the boundary."""
        if isinstance(context, str) and isinstance(choice, str):
            joined = self._tokens(context + choice, "choices", add_special=True, literal=literal)
            if joined[: len(known)] == known:
                return joined[len(known) :]
        return self._tokens(choice, "choices", add_special=False, literal=literal)

    def _check_options(self, sampling: SamplingParams) -> None:
        self.check_ids(sampling.logit_bias, "logit_bias")
        self.check_ids(sampling.stop_token_ids, "stop_token_ids")
        if sampling.stop and self._tokenizer is None:
            raise bad_field("stop", "this model has no tokenizer. Use stop_token_ids.")
        if sampling.top_logprobs and not (sampling.logprobs or sampling.prompt_logprobs):
            raise bad_field("top_logprobs", "it needs logprobs or prompt_logprobs to be on.")

    def _tokens(self, given: Prompt, field: str, add_special: bool, literal: bool = False) -> list[int]:
        if not isinstance(given, str):
            try:
                tokens = list(map(operator.index, given))
            except TypeError:
                raise bad_field(field, "expected a text or a list of token ids.") from None
        elif self._tokenizer is None:
            raise bad_field(field, "this model has no tokenizer. Send token ids.")
        elif len(given) > self.context * _MAX_CHARACTERS_PER_TOKEN:  # Not worth the time to tokenize.
            raise bad_field(field, f"it has {len(given)} characters, and {self.context_limit}. Shorten it.")
        else:
            with as_bad_request(field):
                if literal:
                    (tokens,) = self._literal.encode_batch([given], add_special)
                else:
                    tokens = self._tokenizer.encode(given, add_special)
        self.check_ids(tokens, field)
        return tokens

    def check_ids(self, ids: Iterable[int], field: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.config.vocab:
                raise bad_field(field, f"there is no token {token}. Use ids 0 to {self.config.vocab - 1}.")

    def _start_tokens(self, field: str) -> list[int]:
        """An empty prompt is replaced by the BOS token, or else by EOS."""
        for token in (self.config.bos_id, self._tokenizer and self._tokenizer.bos_id, *sorted(self._eos_ids)):
            if isinstance(token, int) and token < self.config.vocab:
                return [token]
        raise bad_field(field, "it is empty, and this model has no token to begin a text with.")

    @property
    def context_limit(self) -> str:
        """A clause for error messages."""
        if self.context < self.config.context:
            return f"the cache holds {self.context} tokens (see --cache-tokens)"
        return f"the model's context is {self.context} tokens"
