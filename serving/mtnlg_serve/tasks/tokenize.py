"""Texts and conversations to token ids, and ids back to texts. None of it needs the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from mtnlg.text import pieces
from mtnlg_serve.errors import as_bad_request, bad_field
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.fixed_fields import Empty, Off
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.openai.chat import ChatHandler
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import TaskReply, TaskRequest

# Of one call to a server.
MAX_TOKENIZED_TEXTS, MAX_TOKENIZED_BYTES = 4096, 4 << 20
_MAX_IDS, _MAX_IDS_OF_A_TEXT, _MAX_DECODED_CHARACTERS = 1 << 20, 1 << 18, 1 << 24
_LONGEST_PIECE = 100_000
_NOT_FOR_CHAT = {"model", "texts", "add_special", "add_special_tokens", "return_token_strs", "mm_processor_kwargs"}

EncodeBatch = Callable[[list[str]], list[list[int]]]


class TokenizeRequest(TaskRequest, json_schema_extra={"examples": [{"texts": ["Hello"]}]}):
    """Turns texts, or a conversation, into token ids."""

    texts: list[str] | None = Field(None, fail_fast=True, json_schema_extra={"maxItems": MAX_TOKENIZED_TEXTS})
    add_special: bool = Field(True, description="Add what the tokenizer puts around each of `texts`.")
    # The fields of a chat request that bear on its prompt. `ChatHandler` validates them.
    messages: list[Any] | None = Field(None, description="In place of `texts`: as in chat, like the rest.")
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    chat_template_kwargs: Any = None
    continue_final_message: Any = None
    add_generation_prompt: Any = None
    reasoning_effort: Any = None
    # vLLM's, which its clients send at their defaults.
    add_special_tokens: bool | None = Field(
        None, description="It must equal `add_special`, or be false for `messages`."
    )
    return_token_strs: Off = None
    mm_processor_kwargs: Empty = None


class TokenizeReply(TaskReply):
    """A list of ids for each text, or one for a conversation. `start_id` is the token that precedes a document."""

    token_ids: list[list[int]]
    start_id: int | None


class DetokenizeRequest(TaskRequest):
    """Turns lists of token ids into texts."""

    token_ids: list[Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]] = Field(fail_fast=True)
    skip_special: bool = Field(False, description="Leave out special tokens, such as the end of text.")


class DetokenizeReply(TaskReply):
    texts: list[str]


def tokenize(input_processor: InputProcessor, params: TokenizeRequest) -> Steps[TokenizeReply]:
    if (params.texts is None) == (params.messages is None):
        raise bad_field("texts", "give either them or messages.")
    chat = {name: getattr(params, name) for name in params.model_fields_set - _NOT_FOR_CHAT}
    if params.add_special_tokens not in (None, params.add_special and params.messages is None):
        raise bad_field("add_special_tokens", "leave it out. For texts, use add_special.")
    if params.texts is None:
        if "add_special" in params.model_fields_set:
            raise bad_field("add_special", "a conversation's special tokens are its template's. Leave it out.")
        handler = ChatHandler(chat, "", TokenBytes(input_processor.tokenizer("messages")))
        token_ids = [handler.prompt(input_processor)]
    elif chat:
        raise bad_field(min(chat), "it goes with messages, not with texts. Leave it out.")
    else:
        token_ids = yield from _encode(input_processor, params.texts, params.add_special)
    return TokenizeReply(token_ids=token_ids, start_id=input_processor.start_id)


def _encode(input_processor: InputProcessor, texts: list[str], add_special: bool) -> Steps[list[list[int]]]:
    if not texts:
        return []
    check_size(input_processor, "texts", len(texts), MAX_TOKENIZED_TEXTS, "texts")
    size = sum(len(text.encode(errors="replace")) for text in texts)
    check_size(input_processor, "texts", size, MAX_TOKENIZED_BYTES, "bytes of text")
    tokenizer = input_processor.tokenizer("texts")
    opening, closing = pieces.special_ids(tokenizer.encode) if add_special else ([], [])
    token_ids: list[list[int]] = []
    for finished in encode_in_pieces(input_processor, tokenizer.encode_batch, texts, "texts"):
        token_ids += ([*opening, *ids, *closing] for ids in finished)
        if len(token_ids) < len(texts):
            yield []
    return token_ids


def detokenize(input_processor: InputProcessor, params: DetokenizeRequest) -> Steps[DetokenizeReply]:
    tokenizer, rows, field = input_processor.tokenizer("token_ids"), params.token_ids, "token_ids"
    check_size(input_processor, field, len(rows), MAX_TOKENIZED_TEXTS, "lists")
    check_size(input_processor, field, sum(map(len, rows)), _MAX_IDS, "ids")
    check_size(input_processor, field, max(map(len, rows), default=0), _MAX_IDS_OF_A_TEXT, "ids in one list")
    texts, characters, since_pause = [], 0, 0
    for ids in rows:
        if since_pause > pieces.PIECE_CHARACTERS:
            since_pause = 0
            yield []
        input_processor.check_ids(ids, field)
        texts.append(tokenizer.decode(ids, params.skip_special))
        characters, since_pause = characters + len(texts[-1]), since_pause + len(ids)
        check_size(input_processor, field, characters, _MAX_DECODED_CHARACTERS, "characters in the reply")
    return DetokenizeReply(texts=texts)


def encode_in_pieces(
    input_processor: InputProcessor, encode: EncodeBatch, texts: Sequence[str], field: str
) -> Iterator[list[list[int]]]:
    """After each short spell of work, yields the ids of the texts that it has finished, which may be none."""
    shared: dict[int, int] = {}  # One object for each id makes a list of them a fifth of the size.

    def compact(ids: list[int]) -> list[int]:
        return list(map(shared.setdefault, ids, ids))

    with as_bad_request(field):
        for batch in pieces.batches(texts, pieces.PIECE_CHARACTERS, MAX_TOKENIZED_TEXTS):
            if len(text := batch[0]) <= pieces.PIECE_CHARACTERS:
                yield list(map(compact, encode(batch)))
                continue
            ids: list[int] = []
            for start, end, skip in pieces.pieces(lambda part: encode([part])[0], text, longest_piece(input_processor)):
                ids += compact(encode([text[start:end]])[0][skip:])
                yield [ids] if end == len(text) else []


def longest_piece(input_processor: InputProcessor) -> int | None:
    return _LONGEST_PIECE if input_processor.is_server else None


def check_size(input_processor: InputProcessor, field: str, count: int, limit: int, unit: str) -> None:
    if input_processor.is_server and count > limit:
        raise bad_field(field, f"there are {count:,} {unit}, and a call takes {limit:,}. Split it.")
