"""Reads fine-tuning examples from JSON Lines: chat messages, or prompt and reply pairs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, TypeVar

from mtnlg.errors import MtnlgError, suggestion
from mtnlg_data.chat_format import Conversation
from mtnlg_data.documents import (
    BadRecord,
    DocumentReader,
    Reader,
    checked_text,
    first_record,
    require_file,
    value_under,
)

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_DEFAULT_REPLY_KEYS = ("reply", "completion", "response")
_INSTRUCTION_INPUTS = ("input", "context")  # Alpaca's and Dolly's names for what an instruction is about.
_NO_TOOLS = "Fine-tuning takes no tool fields. Write the tools, calls and results into the messages' content."
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Keys:
    """Which keys of a file's records to read. With none of the last three, the first record decides."""

    text: str = "text"
    messages: str | None = None
    prompt: str | None = None
    reply: str | None = None

    @property
    def name_examples(self) -> bool:
        return any(astuple(self)[1:])


USUAL_KEYS = Keys()


def open_reader(
    paths: Sequence[str | Path], keys: Keys = USUAL_KEYS, skip_bad: bool = False
) -> DocumentReader | ConversationReader:
    if keys.messages and (keys.prompt or keys.reply):
        raise MtnlgError("A file is read either as messages or as prompts and replies. Name the keys of one kind.")
    if keys.name_examples and keys.text != USUAL_KEYS.text:
        raise MtnlgError("A file is read either as text or as examples. Name the keys of one kind.")
    found = {path: _example_keys(path, keys) for path in map(Path, paths)}
    examples = {path: named for path, named in found.items() if named}
    if not examples:
        return DocumentReader(paths, keys.text, skip_bad)
    if text := [path for path in found if path not in examples]:
        raise MtnlgError(f"{next(iter(examples))} holds examples, and {text[0]} text. Make a dataset of each kind.")
    return ConversationReader(paths, examples, skip_bad)


class ConversationReader(Reader):
    def __init__(self, paths: Iterable[str | Path], keys: dict[Path, Keys], skip_bad: bool) -> None:
        super().__init__(paths, skip_bad)
        self.keys = keys

    def __iter__(self) -> Iterator[Iterable[str]]:
        """Each conversation's texts, in the form that `DocumentReader` yields, for training a vocabulary."""
        return self.read(lambda conversation: [message["content"] for message in conversation.messages])

    def read(self, convert: Callable[[Conversation], _Item]) -> Iterator[_Item]:
        """A conversation that `convert` refuses is a bad line."""

        def file_items(path: Path) -> Iterator[_Item]:
            return self._records(path, lambda record: convert(_conversation(record, self.keys[path])))

        return self._from_all_files(file_items)


def _example_keys(path: Path, keys: Keys) -> Keys | None:
    """None for a file of documents."""
    require_file(path)
    if keys.messages:
        return keys
    record = first_record(path)
    reply = keys.reply or next((key for key in _DEFAULT_REPLY_KEYS if key in record), _DEFAULT_REPLY_KEYS[0])
    pair = Keys(prompt=keys.prompt or "prompt", reply=reply)
    if keys.name_examples:
        return pair
    if keys.text in record or keys != USUAL_KEYS:
        return None
    return Keys(messages="messages") if "messages" in record else pair if "prompt" in record else None


def _conversation(record: dict[str, Any], keys: Keys) -> Conversation:
    if record.get("tools") or record.get("functions"):
        raise BadRecord(_NO_TOOLS)
    # Each key, the role of a plain string under it, and whether its assistant messages are trained on.
    parts: list[tuple[str | None, str | None, bool]] = []
    if record.get("system") and "system" not in astuple(keys):
        parts.append(("system", "system", False))
    if keys.messages:
        parts.append((keys.messages, None, True))
    else:
        parts += [(keys.prompt, "user", False), (keys.reply, "assistant", True)]
    messages: list[dict[str, Any]] = []
    replies = []
    for key, role, learned in parts:
        assert key
        option = "messages" if keys.messages else "reply" if learned else "prompt"
        given = value_under(key, record, f"Set it with {option}_key or --{option}-key.")
        if role and not isinstance(given, list):
            inputs = [name for name in _INSTRUCTION_INPUTS if record.get(name) and name not in astuple(keys)]
            names = [key, *inputs] if key == "instruction" and role == "user" else [key]
            given = [{"role": role, "content": "\n\n".join(checked_text(record[n], f"'{n}'") for n in names)}]
        if not isinstance(given, list):
            raise BadRecord(f"'{key}' should be a list of messages, each with a role and a content.")
        for number, item in enumerate(given):
            message = _message(item, f"{key}.{number}")
            if learned and message["role"] == "assistant" and item.get("weight") != 0 and messages:
                replies.append(len(messages))
            messages.append(message)
    if not replies:
        raise BadRecord("there is no reply to learn. It needs an assistant's message, after another message.")
    return Conversation(messages, replies)


def _message(item: Any, where: str) -> dict[str, Any]:
    """A checked message, in the form that the server passes to the chat template."""
    if not isinstance(item, dict) or not isinstance(role := item.get("role"), str):
        raise BadRecord(f'{where} should be like {{"role": "user", "content": "Hello"}}.')
    role = role.strip().lower()
    if role in ("tool", "function") or item.get("tool_calls") or item.get("function_call"):
        raise BadRecord(_NO_TOOLS)
    if role not in _ROLES:
        raise BadRecord(f"{where} has the unknown role {role[:40]!r}. {suggestion(role, _ROLES)}")
    if item.get("weight") not in (None, 0, 1):
        raise BadRecord(f"{where}.weight should be 1, or 0 for a reply that is not to be learned.")
    content = item.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise BadRecord(f"{where}.content has a part that is not text. Remove it.")
        content = "\n".join(checked_text(part.get("text"), f"a part of {where}.content") for part in content)
    message = {"role": _ROLES[role], "content": checked_text(content, f"{where}.content")}
    if item.get("name") is not None:
        message["name"] = checked_text(item["name"], f"{where}.name")
    return message
