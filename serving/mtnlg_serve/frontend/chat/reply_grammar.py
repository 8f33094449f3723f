"""The grammar that holds a reply to a schema, a pattern, a choice or its tools. Reasoning stays free."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mtnlg.text.reply_forms import HERMES, CallForm
from mtnlg_serve.engine.sampling.grammar_check import grammar_error
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.cancellation import check_cancelled
from mtnlg_serve.frontend.chat import lark
from mtnlg_serve.frontend.chat.json_schemas import (
    ARGUMENT_LAYOUT,
    CONTENT_LAYOUT,
    MAX_CHARACTERS,
    Budget,
    Json,
    TooLarge,
    enforceable,
    json_rule,
)
from mtnlg_serve.frontend.chat.lark import ANY_SPACE, ANY_TEXT, literal
from mtnlg_serve.frontend.chat.reasoning import Thinking
from mtnlg_serve.frontend.chat.tagged_arguments import Signature
from mtnlg_serve.frontend.chat.tool_parser import CallSyntax

_MAX_SEARCHES = 3  # For a tool whose schema does not compile. Each takes a few processes.
_JSON_PIECE = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)


class Content(NamedTuple):
    """What the answer's text must be: one of a JSON schema, a regex and a list of choices."""

    field: str  # Of the request, for errors.
    schema: Json | None = None
    strict: bool = False
    regex: str | None = None
    choices: list[str] | None = None


class Function(NamedTuple):
    name: str
    parameters: Json
    strict: bool


@dataclass(frozen=True)
class Constraints:
    content: Content | None = None
    functions: tuple[Function, ...] = ()
    call_required: bool = False
    one_call: bool = False
    calls_forbidden: bool = False  # The model has tools in mind, and may use none.

    @property
    def field(self) -> str:
        return "tools" if self.functions or not self.content else self.content.field

    @property
    def text_is_free(self) -> bool:
        return not (self.content or self.call_required)


class ReplyGrammar(NamedTuple):
    lark: str
    calls: CallSyntax | None


def reply_grammar(constraints: Constraints, form: CallForm = HERMES, thinking: Thinking | None = None) -> ReplyGrammar:
    """A grammar that compiles. A schema that does not, and is not strict, is held only to its outline."""
    outlined: set[str] = set()  # Names of functions, and "" for the content.
    while True:
        grammar = _Builder(constraints, form, outlined).build(thinking)
        if not (error := grammar_error(grammar.lark)):
            return grammar
        culprit, own_error = _culprit(constraints, form, outlined)
        loose = {function.name for function in constraints.functions if not function.strict}
        if constraints.content and constraints.content.schema is not None and not constraints.content.strict:
            loose.add("")
        if not (loose - outlined) or (culprit is not None and culprit not in loose - outlined):
            break
        outlined |= loose if culprit is None or len(outlined) + 1 >= _MAX_SEARCHES else {culprit}
    field, subject = _subject(constraints, culprit)
    is_strict = (
        culprit is not None
        and culprit not in loose
        and (culprit or (constraints.content and constraints.content.strict))
    )
    advice = "Correct or simplify it" + (", or leave out strict" if is_strict else "")
    raise bad_field(field, f"{subject} cannot be enforced ({own_error or error}). {advice}.")


def _culprit(constraints: Constraints, form: CallForm, outlined: set[str]) -> tuple[str | None, str]:
    """The first schema that fails by itself and its error, or None if they only fail together."""

    def error(part: Constraints) -> str:
        check_cancelled()
        return grammar_error(_Builder(part, form, outlined).build(None).lark)

    if constraints.content and (found := error(Constraints(constraints.content))):
        return "", found
    suspects = constraints.functions
    while len(suspects) > 1:
        half = suspects[: len(suspects) // 2]
        suspects = half if error(Constraints(functions=half, call_required=True)) else suspects[len(half) :]
    found = error(Constraints(functions=suspects, call_required=True)) if suspects else ""
    return (suspects[0].name if found else None), found


def _subject(constraints: Constraints, name: str | None) -> tuple[str, str]:
    """The field and the words by which an error names a function's schema, or the content's."""
    if name:
        return "tools", f"the schema of {name!r}"
    if name is None or not (content := constraints.content):
        return constraints.field, "the schemas"
    return (
        content.field,
        "the schema" if content.schema is not None else "the choice" if content.choices else "the regex",
    )


class _Builder:
    def __init__(self, constraints: Constraints, form: CallForm, outlined: Collection[str]) -> None:
        self._constraints, self._outlined = constraints, outlined
        self._form = form._replace(separator=None) if constraints.one_call else form
        self._rules: list[str] = []
        self._size, self._budget = 0, Budget()
        self._signatures: dict[str, Signature] = {}
        self._value_rules: dict[str, str] = {}

    def build(self, thinking: Thinking | None) -> ReplyGrammar:
        constraints, answers, calls = self._constraints, [], None
        if constraints.content and not constraints.call_required:
            self._add(self._content_rules(constraints.content), "")
            answers.append("content")
        elif constraints.text_is_free:
            self._add([f"TEXT: {' & '.join(self._text_terminals())}"])
            answers.append("TEXT")
        if constraints.functions:
            for number, function in enumerate(constraints.functions):
                self._add(self._function_rules(f"arguments{number}", function), function.name)
            self._add(self._call_rules())
            answers.append("calls")
            calls = CallSyntax(self._form, self._openings(), constraints.text_is_free, self._signatures)
        self._add([f"answer: {' | '.join(answers)}", *self._start_rules(thinking)])
        return ReplyGrammar("\n".join(self._rules), calls)

    def _add(self, rules: Iterable[str], source: str | None = None) -> None:
        field, subject = _subject(self._constraints, source)
        try:
            for rule in rules:
                self._rules.append(rule)
                self._size += len(rule)
                if self._size > MAX_CHARACTERS:
                    raise TooLarge
        except TooLarge:
            reason = f"its rules have more than {MAX_CHARACTERS:,} characters, descriptions aside."
            raise bad_field(field, f"{reason} Use fewer or smaller ones.") from None
        except RecursionError:
            raise bad_field(field, f"{subject} is nested too deeply. Flatten it.") from None
        except (TypeError, ValueError, OverflowError) as error:
            raise bad_field(field, f"{subject} is not valid ({error}). Correct it.") from None

    def _start_rules(self, thinking: Thinking | None) -> Iterator[str]:
        if thinking is None:
            yield "start: answer"
            return
        is_free = self._constraints.text_is_free
        rest = "reasoning answer" if is_free else r"reasoning /\n{1,2}/? answer"
        yield f"reasoning[lazy]: {ANY_TEXT} {literal(thinking.form.closing)}"
        if thinking.state == "open":
            yield f"start: {rest}"
        else:
            space = ANY_SPACE if is_free else r"/\n?/"
            yield f"opening[lazy]: {space} {literal(thinking.form.opening)}"
            yield f"start: answer | opening {rest}"

    def _text_terminals(self) -> Iterator[str]:
        yield ANY_TEXT
        if self._constraints.calls_forbidden:
            yield from map(lark.without, self._form.markers)
            yield from (f"~({ANY_SPACE} {literal(lead)} {ANY_TEXT})" for lead in self._bare_leads())

    def _content_rules(self, content: Content) -> Iterator[str]:
        if content.schema is None:
            terminal = " | ".join(map(literal, content.choices)) if content.choices else lark.regex(content.regex or "")
            yield from ("content: CONTENT", f"CONTENT: {terminal}")
            return
        schema = enforceable(content.schema, content.strict, "" in self._outlined, self._budget)
        is_like_call = bool(self._constraints.functions) and self._form.is_bare
        if is_like_call and isinstance(declared := schema.get("properties", {}), dict):
            # Otherwise a free-form object could pass for a call, with any arguments.
            key = self._form.after_name.split('"')[-2]
            schema["properties"] = declared | {key: declared.get(key, False)}
        # Where white space is free the lexer skips it, and so would drop a call that has begun in the same way.
        yield f"content: {json_rule(schema, ARGUMENT_LAYOUT if is_like_call else CONTENT_LAYOUT, content.strict)}"

    def _function_rules(self, rule: str, function: Function) -> Iterator[str]:
        outline = function.name in self._outlined
        schema = {"type": "object"} | enforceable(function.parameters, function.strict, outline, self._budget)
        if schema.get("properties") == {}:  # At the top, it declares that there are no arguments.
            schema.setdefault("additionalProperties", False)
        if not self._form.tags:
            yield f"{rule}: {json_rule(schema, ARGUMENT_LAYOUT, function.strict)}"
            return
        self._signatures[function.name] = signature = Signature(schema, self._budget)
        if function.strict and not signature.is_exact:
            raise ValueError("with strict, this model's form of calls needs plain properties at the top")
        yield from signature.rules(rule, self._form.tags, function.strict, self._value_rules)

    def _call_rules(self) -> Iterator[str]:
        form, is_free = self._form, self._constraints.text_is_free
        first_id, last_id = (self._optional_id(place) for place in (form.id_after_name, form.id_after_arguments))
        # The lexer never goes back, so a bare call must split as the JSON content that it may yet turn out to be.
        is_like_content = form.is_bare and not (is_free or self._constraints.call_required)

        def header(name: str) -> str:
            if is_like_content:
                return " ".join(map(literal, _JSON_PIECE.findall(form.before_name + name + form.after_name)))
            return (
                f"{literal(name)} {first_id} {literal(form.after_name)}"
                if first_id
                else literal(name + form.after_name)
            )

        named = (f"{header(each.name)} arguments{number}" for number, each in enumerate(self._constraints.functions))
        yield f"call: ({' | '.join(named)}) {last_id} {literal(form.closing)}"
        leads, end = [] if form.separator is None else [form.separator + form.before_name], literal(form.end)
        if form.separator and form.separator.isspace():
            # Some models write none. Others end every call with it, which must not force them to make another.
            leads, end = [*leads, form.before_name], f"{literal(form.separator)}?"
        more = f"(({' | '.join(map(literal, leads))}) call)*" if leads else ""
        yield f"rest: call {more} {end}"
        yield f"marker[lazy]: {ANY_TEXT if is_free else ''} {literal(form.marker)}"
        if is_like_content:
            yield "calls: marker? rest"
            return
        space = '" "?' if form.start else ""  # Mistral's tokenizers differ in whether one follows the marker.
        ways = [f"marker {space} {literal((form.start + form.before_name).removeprefix(form.marker))} rest"]
        if form.is_bare:
            yield f"bare[lazy]: {ANY_SPACE if is_free else ''} ({' | '.join(map(literal, self._bare_leads()))})"
            ways.append("bare rest")
        elif is_free and form.also_before_name:
            yield f"bare[lazy]: {ANY_TEXT} ({' | '.join(map(literal, form.also_before_name))})"
            ways.append("bare rest")
        yield f"calls: {' | '.join(ways)}"

    def _optional_id(self, place: str) -> str:
        before, _, after = place.partition("{}")
        return place and f"({literal(before)} /[a-zA-Z0-9]{{{self._form.id_length}}}/ {literal(after)})?"

    def _bare_leads(self) -> tuple[str, ...]:
        return (self._form.before_name, *self._form.also_before_name) if self._form.is_bare else ()

    def _openings(self) -> tuple[str, ...]:
        form, constraints = self._form, self._constraints
        if form.is_bare and constraints.content and not constraints.call_required:
            return form.marker, *(form.before_name + each.name + form.after_name for each in constraints.functions)
        return form.marker, *self._bare_leads()
