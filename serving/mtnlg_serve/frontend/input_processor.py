"""Turns what a client sends into requests that the engine can trust."""

from __future__ import annotations

import itertools
import operator
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError, suggestion
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_serve.engine.messages import Head, Request, SamplingParams, Texts
from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.capabilities import require
from mtnlg_serve.frontend.chat_template import LiteralTokenizer, blaming

if TYPE_CHECKING:
    from mtnlg.text.bert_inputs import Pair
    from mtnlg_serve.frontend.chat_template import ChatTemplate

Prompt = str | Sequence[int]

_MOST_CHARACTERS_IN_A_TOKEN = 128
_NO_SAMPLING = SamplingParams()
_Model = TypeVar("_Model", bound=BaseModel)


def read_fields(model: type[_Model], body: Mapping[str, Any]) -> _Model:
    """A null stands for a field that is left out."""
    given, known = {field: value for field, value in body.items() if value is not None}, model.model_fields
    if (unknown := next((field[:100] for field in given if field not in known), None)) is not None:
        raise BadRequest(f"{unknown!r} is not a field of this API. {suggestion(unknown, known)}", unknown)
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise BadRequest.from_validation(error) from None


def read_sampling(options: Mapping[str, Any]) -> SamplingParams:
    try:
        return SamplingParams.model_validate(options)
    except ValidationError as error:
        raise BadRequest.from_validation(error) from None


class InputProcessor:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer | None, context: int, is_shared: bool = False) -> None:
        """A server `is_shared` among clients, so it bounds the size of a call."""
        self.config, self._tokenizer, self.context, self.is_shared = config, tokenizer, context, is_shared
        own_end = (tokenizer.eos_id,) if tokenizer and tokenizer.eos_id in range(config.vocab) else ()
        self._eos_ids = frozenset(token for token in config.eos_ids or own_end if token is not None)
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
    ) -> Request:
        """A `grammar` with anything of a user's in it, beyond literal text, must have passed `check_grammar`."""
        require(self.config, "completions")
        self._check_options(sampling)
        tokens = self._tokens(prompt, field, add_special=True) or self._opening(field)
        room = self.context - len(tokens)
        if room < 0:
            raise BadRequest(f"{field}: it has {len(tokens)} tokens, and {self.limit}. Shorten it.", field)
        max_tokens = room if sampling.max_tokens is None else sampling.max_tokens
        if max_tokens > room:
            raise BadRequest(
                f"max_tokens: {max_tokens} new tokens do not fit after a prompt of {len(tokens)}, as {self.limit}. "
                f"Ask for {room} or fewer, or shorten the prompt.",
                "max_tokens",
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
        )

    def scoring(
        self, context: Prompt, choices: Sequence[Prompt], field: str = "context", plain: bool = False
    ) -> Request:
        """With `plain`, special-token text stays text."""
        require(self.config, "likelihoods")
        if isinstance(choices, str) or not len(choices):
            raise BadRequest("choices: give a list of one or more texts or lists of token ids.", "choices")
        spaces = ""
        if isinstance(context, str) and all(isinstance(choice, str) for choice in choices):
            # A word's token starts with the space before it.
            context, spaces = context.rstrip(" "), context[len(context.rstrip(" ")) :]
        known = self._tokens(context, field, add_special=True, plain=plain)
        endings = [self._ending(context, known, spaces + x if isinstance(x, str) else x, plain) for x in choices]
        prompt = known or self._opening(field)
        if not all(endings):
            raise BadRequest(f"choices: number {endings.index([])} is empty. Give each at least one token.", "choices")
        if (longest := len(prompt) + max(map(len, endings))) > self.context:
            message = f"{field}: with the longest choice it has {longest} tokens, and {self.limit}. Shorten it."
            raise BadRequest(message, field)
        return Request(
            id=next(self._ids),
            prompt=prompt,
            sampling=SamplingParams(),
            max_tokens=0,
            seed=0,
            endings=endings,
            score_from=len(prompt),
        )

    def reading(self, head: Head, pairs: Sequence[Pair], field: str, top_k: int = 0) -> Request:
        """For an encoder. The pairs must fit its context."""
        tokens = list(itertools.chain.from_iterable(pair.ids for pair in pairs))
        self.check_ids(tokens, field)
        texts = Texts(
            head=head,
            lengths=[len(pair.ids) for pair in pairs],
            boundaries=[pair.boundary for pair in pairs],
            mask_id=self._tokenizer.mask_id if self._tokenizer else None,
            top_k=top_k,
        )
        return Request(id=next(self._ids), prompt=tokens, sampling=_NO_SAMPLING, max_tokens=0, seed=0, texts=texts)

    def tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise BadRequest(f"{field}: this model has no tokenizer. Put one in its folder.", field)
        return self._tokenizer

    def plain(self, text: str, field: str) -> list[int]:
        """A document's tokens, in which special-token text stays text."""
        return self._tokens(text, field, add_special=True, plain=True)

    def document(self, text: str, field: str, add_special: bool) -> list[int]:
        """A text's tokens, however many."""
        tokenizer = self.tokenizer(field)
        with blaming(field):
            return tokenizer.encode(text, add_special)

    @property
    def start_id(self) -> int | None:
        """The tokenizer's token for the start of a document."""
        if self._tokenizer is None:
            return None
        return self._tokenizer.eos_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def following(self, text: str, field: str) -> list[int]:
        """Like `plain`, for a text that comes after other tokens."""
        return self._ending("A", self.plain("A", field), text, plain=True)

    def token_starts(self, text: str, field: str) -> list[int]:
        return self._literal.starts(text, field)

    def template(self, field: str) -> ChatTemplate:
        require(self.config, "chat")
        if not self.is_chat_model:
            raise BadRequest(
                f"{field}: this model has no chat template. Use completions, serve a chat model, "
                "or put a chat_template.jinja beside its tokenizer.",
                field,
            )
        if self._template is None:
            from mtnlg_serve.frontend.chat_template import ChatTemplate

            self._template = ChatTemplate(self._literal.settings, field)
        return self._template

    def conversation(
        self, messages: list[Any], field: str, tools: list[Any] | None = None, opening: str = ""
    ) -> list[int]:
        """The prompt for the assistant's next message, begun with `opening`."""
        template, literal = self.template(field), self._literal
        try:
            messages, tools = literal.hide(messages), literal.hide(tools)
        except RecursionError:
            raise BadRequest(f"{field}: the JSON in them is nested too deeply. Flatten it.", field) from None
        text = literal.reveal(template.render(messages, tools, field)) + opening
        return self._tokens(text, field, add_special=False, plain=True)

    @cached_property
    def _literal(self) -> LiteralTokenizer:
        if self._tokenizer is None:
            raise BadRequest("This model has no tokenizer, so it takes only token ids. Put one in its folder.")
        return LiteralTokenizer(self._tokenizer)

    def _ending(self, context: Prompt, known: list[int], choice: Prompt, plain: bool) -> list[int]:
        """The choice's tokens in the joined text; or on its own, if one token of that would span both."""
        if isinstance(context, str) and isinstance(choice, str):
            joined = self._tokens(context + choice, "choices", add_special=True, plain=plain)
            if joined[: len(known)] == known:
                return joined[len(known) :]
        return self._tokens(choice, "choices", add_special=False, plain=plain)

    def _check_options(self, sampling: SamplingParams) -> None:
        self.check_ids(sampling.logit_bias, "logit_bias")
        self.check_ids(sampling.stop_token_ids, "stop_token_ids")
        if sampling.stop and self._tokenizer is None:
            raise BadRequest("stop: this model has no tokenizer. Use stop_token_ids.", "stop")
        if sampling.top_logprobs and not (sampling.logprobs or sampling.prompt_logprobs):
            raise BadRequest("top_logprobs: it needs logprobs or prompt_logprobs to be on.", "top_logprobs")

    def _tokens(self, given: Prompt, field: str, add_special: bool, plain: bool = False) -> list[int]:
        if not isinstance(given, str):
            try:
                tokens = list(map(operator.index, given))
            except TypeError:
                raise BadRequest(f"{field}: expected a text or a list of token ids.", field) from None
        elif self._tokenizer is None:
            raise BadRequest(f"{field}: this model has no tokenizer. Send token ids.", field)
        elif len(given) > self.context * _MOST_CHARACTERS_IN_A_TOKEN:  # Not worth the time to tokenize.
            raise BadRequest(f"{field}: it has {len(given)} characters, and {self.limit}. Shorten it.", field)
        elif plain:
            tokens = self._literal.encode(given, field, add_special)
        else:
            try:
                tokens = self._tokenizer.encode(given, add_special)
            except MtnlgError as error:
                raise BadRequest(f"{field}: {error}", field) from None
        self.check_ids(tokens, field)
        return tokens

    def check_ids(self, ids: Iterable[int], field: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.config.vocab:
                raise BadRequest(f"{field}: there is no token {token}. Use ids 0 to {self.config.vocab - 1}.", field)

    def _opening(self, field: str) -> list[int]:
        """What stands for an empty prompt: the token that precedes a document."""
        for token in (self.config.bos_id, self._tokenizer and self._tokenizer.bos_id, *sorted(self._eos_ids)):
            if isinstance(token, int) and token < self.config.vocab:
                return [token]
        raise BadRequest(f"{field}: it is empty, and this model has no token to begin a text with.", field)

    @property
    def limit(self) -> str:
        if self.context < self.config.context:
            return f"the cache holds {self.context} tokens (see --cache-tokens)"
        return f"the model's context is {self.context} tokens"
