"""What the grammar for tools lets through, and how such text is read."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLTokenizer

from mtnlg.text.tool_calls import TAG, format_tool_call
from mtnlg_serve.engine.sampling.grammar_sandbox import compile_grammar
from mtnlg_serve.frontend.openai.chat_grammar import reply_grammar
from mtnlg_serve.frontend.openai.chat_schemas import ChatRequest
from mtnlg_serve.frontend.tool_parser import ToolCallParser
from support.chat_models import TOOLS, user

CLEAR = format_tool_call("clear", "{}")
PLOT = format_tool_call("plot", '{"label": "a", "x": 3, "kind": "</tool_call>"}')
NAMED = {"type": "function", "function": {"name": "plot"}}
OBJECT = {"response_format": {"type": "json_object"}}

awkward = st.lists(st.sampled_from(["<", "<tool_", "call>", "}", "\n", "</tool_call>", '"', "é", " "])).map("".join)


def accepts(text, **body):
    grammar = reply_grammar(ChatRequest.model_validate({"messages": user(""), "tools": TOOLS, **body}))
    matcher = compile_grammar(LLTokenizer("byte"), grammar.lark)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        (
            {},
            ["", "Hi <tool_", f"Sure.\n{PLOT}", f"{PLOT}\n{CLEAR}"],
            [f"{TAG}x", f"{PLOT}x", format_tool_call("f", "{}")],
        ),
        (
            {"tool_choice": "required"},
            [CLEAR, f"{CLEAR}\n{PLOT}"],
            ["", "Hi", f"Hi{CLEAR}", format_tool_call("plot", "{}")],
        ),
        ({"tool_choice": NAMED}, [PLOT], [CLEAR, f"{PLOT}\n{PLOT}"]),
        ({"parallel_tool_calls": False}, ["Hi", CLEAR], [f"{CLEAR}\n{CLEAR}"]),
        (OBJECT, ['{\n  "a": "<tool_call>"\n}', CLEAR], ["Hi", "[]", "{" + " " * 50 + "}", f"{{}}{CLEAR}"]),
    ],
)
def test_the_grammar_follows_tool_choice(body, good, bad):
    assert [text for text in good if not accepts(text, **body)] == []
    assert [text for text in bad if accepts(text, **body)] == []


def read(chunks, text_before_calls=True):
    parser, content, calls = ToolCallParser(text_before_calls), "", []
    for index, chunk in enumerate(chunks, 1):
        text, parts = parser.parse(chunk, last=index == len(chunks))
        content += text
        for part in parts:
            calls += [[part.name, ""]] if part.id else []
            calls[part.number][1] += part.arguments
    return content, calls, parser.calls_are_complete


@given(awkward.filter(lambda text: TAG not in text), st.lists(awkward, max_size=3), st.data())
def test_any_cuts_give_the_same_message(content, values, data):
    calls = [[f"f{index}", json.dumps({"a": {"b": value}}, ensure_ascii=False)] for index, value in enumerate(values)]
    text = content + "\n".join(format_tool_call(*call) for call in calls)
    assert read([text]) == (content, calls, bool(calls))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), min_size=1)))
    chunks = [text[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]
    assert read(chunks) == read([text[: cuts[-1]]]) == read([*text[: cuts[-1]], ""])


def test_a_tag_inside_json_content_is_no_call():
    text = json.dumps({"a": CLEAR})
    assert read([*text], text_before_calls=False) == (text, [], False)
    assert read([*CLEAR], text_before_calls=False) == ("", [["clear", "{}"]], True)
