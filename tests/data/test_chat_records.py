"""Chats and texts in the forms and containers that other tools write, and under the first reading rules."""

import csv
import gzip
import json
import re
import unicodedata
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.conversations import Keys
from mtnlg_data.dataset_cache import check_source, prepare, reading_notes
from mtnlg_data.indexed_dataset import IndexedDataset
from mtnlg_serve.frontend.input_processor import InputProcessor
from support.chat_models import FORM_TEMPLATES, ScriptedChat


def template(content="m.content", cue="", top="", messages="messages"):
    turns = "{% for m in " + messages + " %}<s>{{ m.role }}:{{ " + content + " }}</s>{% endfor %}"
    return top + turns + "{% if add_generation_prompt %}<s>assistant:" + cue + "{% endif %}"


PLAIN = template()
HERMES = template(
    "m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}{{ ''",
    top="{% if tools %}{{ tools | tojson }}{% endif %}",
)
DROPS_CALLS = template(top="{% if xml_tools %}tools, in <tool_call>{% endif %}")
NO_SYSTEM = template(messages="messages if m.role != 'system'")
CUT = "m.content.rpartition('</think>')[2].lstrip()"
LAST_REASONING = (
    "('<think>' + m.reasoning_content + '</think>' if loop.last and m.reasoning_content else '') + m.content"
)


def tokenizer_with(source=PLAIN):
    backend = tokenizers.Tokenizer.from_str(Tokenizer.train_bpe([], 257).serialize()[0])
    backend.add_special_tokens(["<s>", "</s>", "<SQL>"])
    return Tokenizer(backend, {"chat_template": source})


def talk(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def save(path, records):
    keys = list(dict.fromkeys(key for record in records for key in record))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({key: [x.get(key) for x in records] for key in keys}), path)
    elif path.suffix in (".csv", ".tsv"):
        spell = json.dumps if path.suffix == ".csv" else repr  # As Excel's users and pandas do.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, keys, delimiter=";" if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows({key: x if isinstance(x, str) else spell(x) for key, x in row.items()} for row in records)
    else:
        path.write_text(
            json.dumps(records, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, records))
        )
    return path


@pytest.fixture
def read(tmp_path):
    """Each document's text, with what is learned in «»."""

    def read(records, source=PLAIN, name="a.jsonl", **keys):
        tokenizer, path = tokenizer_with(source), save(tmp_path / name, records) if records else tmp_path / name
        dataset = IndexedDataset(prepare(path, tokenizer, tmp_path / "cache", Keys(**keys)))
        read.notes, read.dataset = reading_notes(dataset.prefix), dataset
        marks = [tokenizer.encode(mark) for mark in "«»"]
        for number, ids in enumerate(dataset):
            marked, scored = [], [False, *dataset.replies(number), False]
            for index in range(len(ids) + 1):
                marked += marks[int(scored[index])] * int(scored[index] != scored[index + 1])
                marked += ids[index : index + 1].tolist()
            yield tokenizer.decode(marked)

    def listed(*arguments, **options):
        found = list(read(*arguments, **options))
        listed.notes, listed.dataset = read.notes, read.dataset
        return found

    return listed


CONTAINERS = ["a.jsonl", "a.json", "part-0000", "a.csv", "a.tsv", "a.parquet"]
ASKED, ABOUT, REPLY = 'Say "é",', "twice;\nplease", "é, é"
WHOLE = f"{ASKED}\n\n{ABOUT}"
FORMS = {
    "openai": {"messages": talk(WHOLE, REPLY)},
    "with text": {"messages": talk(WHOLE, REPLY), "text": "Hi"},
    "ultrachat": {"prompt": WHOLE, "messages": talk(WHOLE, REPLY)},
    "sharegpt": {"conversations": shared(("human", WHOLE), ("gpt", REPLY))},
    "alpaca": {"instruction": ASKED, "input": ABOUT, "output": REPLY, "text": "### Instruction"},
    "no input": {"instruction": WHOLE, "input": "", "output": REPLY},
    "dolly": {"instruction": ASKED, "context": ABOUT, "response": REPLY},
    "trl": {"prompt": WHOLE, "completion": REPLY},
    "trl chat": {"prompt": talk(WHOLE), "completion": talk("", REPLY)[1:]},
    "prompt and input": {"prompt": ASKED, "input": ABOUT, "response": REPLY},
    "question": {"Question": WHOLE, "Answer": REPLY},
    "input": {"input": WHOLE, "output": REPLY},
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_form_of_chat_in_every_container_is_the_same_example(read, name):
    for form in FORMS.values():
        assert read([form] * 2, name=name) == [f"<s>user:{WHOLE}</s><s>assistant:«{REPLY}</s>»"] * 2


@pytest.mark.parametrize("name", CONTAINERS)
def test_texts_in_every_container_are_documents_and_other_keys_are_named(read, name):
    records = [{"id": 1, "text": WHOLE}, {"id": 2, "text": " "}, {"id": 3, "text": REPLY, "url": "x"}]
    for _ in ("tokenized", "from the cache"):
        assert read(records, name=name) == [f"{WHOLE}<|endoftext|>", f"{REPLY}<|endoftext|>"]
        assert read.notes == ["keys that are not read: id, url", "1 left out as empty"]


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "marked": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
    "blank lines": lambda text: f"\n{text}\n \n".encode(),
    "title": lambda text: f"My export\n\n{text}".encode(),
    "windows-1252": lambda text: text.encode("cp1252"),
    "nfd": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("name", CONTAINERS[:-1])
@pytest.mark.parametrize("record", [{"text": WHOLE}, FORMS["sharegpt"], FORMS["alpaca"]], ids=["text", "chat", "pair"])
def test_each_way_of_saving_gives_the_clean_result_or_names_the_cause(read, tmp_path, name, record):
    clean, text = read([record] * 2, name=name), (tmp_path / name).read_text("utf-8-sig").replace("\\u00e9", "é")
    for way, saved in SAVED.items():
        (tmp_path / name).write_bytes(saved(text))
        if way == "windows-1252" or (way == "title" and not name.endswith("sv")):
            with pytest.raises(MtnlgError, match=r"line \d+: " + ("not valid JSON" if way == "title" else "not UTF-8")):
                read(None, name=name)
        elif way == "nfd":
            assert read(None, name=name) == [unicodedata.normalize("NFD", each) for each in clean]
            assert "not in Unicode's NFC form" in read.notes[-1]
        else:
            assert read(None, name=name) == clean, way


def test_what_an_example_leaves_out_is_named(read):
    first, second = {"messages": talk("a", "b"), "text": "a", "none": None}, {"prompt": "a", "reply": ""}
    first["messages"][1]["mood"] = "glad"
    assert len(read([first, first, second])) == 2
    assert read.notes == ["keys that are not read: messages[].mood, text", "1 left out as empty"]


def test_system_prompts_and_history(read):
    record = {"system": "s", "history": [["a", "b"]], "instruction": "c", "output": 4}
    assert read([record]) == ["<s>system:s</s><s>user:a</s><s>assistant:«b</s>»<s>user:c</s><s>assistant:«4</s>»"]


def test_a_folder_or_a_glob_is_one_source(read, tmp_path):
    (tmp_path / "set").mkdir()
    save(tmp_path / "set/2.parquet", [{"prompt": "c", "reply": "d"}])
    save(tmp_path / "set/1.json", [{"messages": talk("a", "b")}])
    (tmp_path / "set/0.jsonl").touch()
    (tmp_path / "set/README.md").write_text("About this set")
    expected = ["<s>user:a</s><s>assistant:«b</s>»", "<s>user:c</s><s>assistant:«d</s>»"]
    assert read(None, name="set") == read(None, name="set/[12].*") == expected
    (tmp_path / "set/3.txt").write_text("prose")
    assert "3.txt does not" in check_source(tmp_path / "set", Keys())


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "2+2?", "completion": "5", "label": False}, "preference data .*KTO"),
        ({"prompt": "2+2?", "completion": "4", "label": True}, "preference data .*KTO"),
        ({"messages": talk("a", "b"), "kto_tag": False}, "preference data .*KTO"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data .*DPO"),
        ({"messages": talk("a", "b"), "chosen": talk("a", "b"), "rejected": talk("a", "c")}, "preference data"),
        ({"problem": "a", "solution": "b", "answer": "c"}, "'answer' or 'solution' could be the reply"),
        ({"text": "passage", "question": "why", "answer": "so"}, "could be a text, or an example"),
        ({"question": "a", "choices": ["b", "c"], "answer": 1}, "its choices"),
        ({"prompt": "a", "words": "b"}, "no key 'reply'.*words"),
    ],
)
def test_preferences_and_ambiguous_records_are_refused_at_once(tmp_path, name, record, message):
    assert re.search(f"{name}, (line|row) [12]: .*{message}", check_source(save(tmp_path / name, [record]), Keys()))


def test_only_the_good_replies_of_preference_data_can_be_named(read):
    assert read([{"prompt": "a", "chosen": "b", "rejected": "c"}], reply="chosen")[0].endswith("«b</s>»")
    with pytest.raises(MtnlgError, match=r"line 2: .*preference"):
        read([{"prompt": "a", "completion": "b", "label": label} for label in (True, False)], reply="completion")


FUNCTIONS = [
    {"parameters": {"type": "object", "properties": {key: {"type": "string"}}}, "name": name}
    for name, key in (("find", "q"), ("add", "n"))
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALL = {"name": "find", "arguments": '{"q": "Malmö"}'}
CALLING = [
    *talk("How deep?"),
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "12 m"},
    {"role": "assistant", "content": "Twelve."},
]
TURNS = [("human", "How deep?"), ("function_call", json.dumps(CALL)), ("observation", "12 m"), ("gpt", "Twelve.")]
SHARED_CALLING = {"conversations": shared(*TURNS), "tools": json.dumps(FUNCTIONS)}
SOURCES = {"plain": PLAIN, "own": HERMES, "drops": DROPS_CALLS, "no system": NO_SYSTEM}


@pytest.mark.parametrize("name", [*SOURCES, *FORM_TEMPLATES])
def test_tools_are_written_as_the_server_writes_and_parses_them(read, name):
    source = SOURCES.get(name) or FORM_TEMPLATES[name].replace("<|im_start|>", "<s>").replace("<|im_end|>", "</s>")
    (expected,) = read([{"messages": CALLING, "tools": TOOLS}], source)
    tokenizer, ids = tokenizer_with(source), read.dataset[0].tolist()
    assert ids == ScriptedChat(tokenizer, messages=CALLING[:3], tools=TOOLS).prompt + tokenizer.encode("Twelve.</s>")
    assert '"name": "add"' in expected
    assert ("You can call" in expected) == (name in ("plain", "drops", "no system"))
    chat, reply = ScriptedChat(tokenizer, tools=TOOLS), expected.split("«")[1].split("</s>")[0]
    assert chat.allows(reply) and chat.read(reply).calls == [tuple(CALL.values())]
    if "mistral" in name:  # The forms below have no ids.
        assert re.fullmatch(re.sub("[0-9a-f]{9}", "[0-9a-f]{9}", re.escape(expected)), *read([SHARED_CALLING], source))
        return

    older = [CALLING[0], {"role": "assistant", "function_call": CALL}, {"role": "function", "content": "12 m"}]
    for record in (
        {"messages": CALLING, "tools": TOOLS},
        {"messages": list(map(json.dumps, CALLING)), "tools": json.dumps(TOOLS)},
        {"messages": [*older, CALLING[3]], "functions": FUNCTIONS},
        SHARED_CALLING,
    ):
        assert read([record], source, "a.parquet") == read([record], source, "a.csv") == [expected]


def test_a_template_that_takes_one_call_a_turn_learns_each_call(read):
    both = CALLING[1] | {"tool_calls": [{"id": key, "function": CALL} for key in "ab"]}
    results = [{"role": "tool", "tool_call_id": key, "content": key * 3} for key in "ba"]
    source = FORM_TEMPLATES["llama3"].replace("<|im_start|>", "<s>").replace("<|im_end|>", "</s>")
    (text,) = read([{"messages": [CALLING[0], both, *results, CALLING[3]], "tools": TOOLS}], source)
    assert re.findall('«{"name": "find"|aaa|bbb', text) == ['«{"name": "find"', "aaa", '«{"name": "find"', "bbb"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PLAIN, "«<think>\nsix\n</think>\n\n12</s>»"),
        (template(CUT), "«<think>\nsix\n</think>\n\n12</s>»"),
        (template(CUT, cue="<think>{{ '\\n' }}"), "<think>\n«six\n</think>\n\n12</s>»"),
        (template(cue="<think>{{ '\\n' }}"), "<think>\n«six\n</think>\n\n12</s>»"),
        (template(cue="<think>{{ '\\n' if enable_thinking else '</think>' }}"), "<think>\n«six\n</think>\n\n12</s>»"),
    ],
)
def test_reasoning_is_learned_whatever_the_template_does_with_it(read, source, expected):
    apart = [*talk("a"), {"role": "assistant", "content": "12", "reasoning_content": "six"}]
    for record in (
        {"messages": apart},
        {"prompt": "a", "reply": "<think>\nsix\n</think>\n\n12"},
        {"question": "a", "reasoning": "six", "answer": "12"},
    ):
        assert read([record], source) == [f"<s>user:a</s><s>assistant:{expected}"]


def test_reasoning_that_the_answer_repeats_is_learned_too(read):
    assert read([{"prompt": "a", "reply": "<think>12</think>12"}], template(CUT))[0].endswith(
        "«<think>12</think>12</s>»"
    )


def test_a_template_that_writes_only_the_last_reasoning_gives_an_example_for_each(read):
    messages = [message | {"reasoning_content": "r"} for message in talk("a", "b", "c", "d")]
    assert read([{"messages": messages}], template(LAST_REASONING)) == [
        "<s>user:a</s><s>assistant:«<think>r</think>b</s>»",
        "<s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:«<think>r</think>d</s>»",
    ]


@pytest.mark.slow
def test_a_special_token_is_that_token_in_training_but_text_in_a_request(read, tmp_path):
    import transformers

    messages, tokenizer = talk("<SQL>?", "<SQL> a </s> b"), tokenizer_with()
    read([{"messages": messages}])
    tokenizer.save(tmp_path / "saved")
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "saved")
    assert read.dataset[0].tolist() == reference.apply_chat_template(messages, return_dict=False)
    config = ModelConfig(family="gpt", layers=1, hidden=8, heads=1, context=99, vocab=tokenizer.vocab_size)
    assert tokenizer.encode("<SQL>")[0] not in InputProcessor(config, tokenizer, 99).conversation(messages[:1], "")


def test_a_reply_has_one_end_token_and_is_not_cut_at_another(read):
    assert read([{"prompt": "a", "reply": "b</s>\n"}])[0].endswith("«b</s>»")
    reply = "b<|endoftext|>c"
    assert read([{"prompt": "a", "reply": reply}], PLAIN.replace("</s>", ""))[0].endswith(f"«{reply}<|endoftext|>»")


RELEASED = {
    "a.csv": "prompt,completion\nWhy?,So.\n",
    "part-0000": '{"content": "First."}\n',
    "text.jsonl": json.dumps({"messages": talk("Hi", "Hello"), "text": "Hi"}),
    "input.jsonl": json.dumps({"system": "s", "prompt": "Translate", "input": "Good", "response": "Bon"}),
    "special.jsonl": json.dumps({"prompt": "<SQL>", "reply": "<s>a</s>"}),
    "think.jsonl": json.dumps({"messages": talk("a", "<think>six</think>12", "b", "")}),
    "kto.jsonl": json.dumps({"prompt": "2+2?", "completion": "5", "label": False}),
}
# The name in the cache, and the dataset's identity, that release 0.1.0 gave each.
RELEASED_TOKENS = {
    "a.csv": "tokens-3ca400ff 8768aac0",
    "input.jsonl": "tokens-77eb60e7 92538f8e",
    "kto.jsonl": "tokens-fda13c0c f9458f57",
    "part-0000": "tokens-d1ab4994 89f9a1bf",
    "special.jsonl": "tokens-5d694d7c d9b5dfe2",
    "text.jsonl": "tokens-6db38107 69e3a711",
    "think.jsonl": "tokens-a0e9a310 2ec5329c",
}


@pytest.mark.parametrize("name", RELEASED)
def test_the_first_rules_give_the_tokens_of_the_release_from_a_shared_cache(tmp_path: Path, name):
    (path := tmp_path / name).write_text(RELEASED[name])
    tokenizer = tokenizer_with(template(CUT))
    newer = None if check_source(path, Keys()) else IndexedDataset(prepare(path, tokenizer, tmp_path))
    first = IndexedDataset(prepare(path, tokenizer, tmp_path, Keys(rules=1)))
    assert f"{first.prefix.name[:15]} {first.identity[:8]}" == RELEASED_TOKENS[name]
    assert newer is None or newer.identity != first.identity
    assert newer is None or prepare(path, tokenizer, tmp_path) == newer.prefix
