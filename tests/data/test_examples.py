"""Fine-tuning examples: their tokens and masks, against transformers and the server, and their packing."""

import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.blend import UNSCORED, Blend
from mtnlg_data.chat_format import ChatFormat, with_chat_template
from mtnlg_data.cli import main
from mtnlg_data.conversations import Keys
from mtnlg_data.dataset_cache import prepare, train_vocabulary
from mtnlg_data.indexed_dataset import DatasetWriter, IndexedDataset
from mtnlg_serve.frontend.input_processor import InputProcessor

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
# No end token, a cue whose space joins the reply's first word, and earlier replies cut short.
AWKWARD = (
    "{% for m in messages %}{{ m.role }}: "
    "{{ m.content if loop.last or m.role != 'assistant' else m.content[:4] }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
)


def talk(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


TALKS = [
    talk("What is a list?", "A sequence."),
    [
        {"role": "system", "content": "Be brief."},
        *talk(" Héllo 日本語🙂\n", "the {{ 7 }}", "And\u2028then?", "No.\nBye "),
    ],
]


@pytest.fixture
def save(tmp_path):
    def save(records, name="examples.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return save


@pytest.fixture
def read(save, tmp_path, small_tokenizer):
    def read(records, tokenizer=small_tokenizer, **keys):
        return IndexedDataset(prepare(save(records), tokenizer, tmp_path / "cache", Keys(**keys)))

    return read


def make_tokenizer(prose, template, spaces=False):
    """With `spaces`, one like Llama 2's: a space and a BOS before each text."""
    if spaces:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>", "</s>"])
        backend.train_from_iterator(prose[:20_000].splitlines(), trainer)
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    else:
        backend = tokenizers.Tokenizer.from_str(Tokenizer.train_bpe([prose[:20_000]], 400).serialize()[0])
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return Tokenizer(backend, {"chat_template": template})


def replies_of(dataset, number):
    """Each reply's ids, with all the ids before it."""
    ids, edges = dataset[number].tolist(), np.flatnonzero(np.diff([0, *dataset.replies(number), 0]))
    return [(ids[:start], ids[start:stop]) for start, stop in edges.reshape(-1, 2)]


@pytest.mark.parametrize(("template", "spaces"), [(None, False), (None, True), (CHATML, False), (CHATML, True)])
def test_tokens_and_masks_are_those_of_transformers(read, prose, tmp_path, template, spaces):
    import transformers

    tokenizer = make_tokenizer(prose, template, spaces)
    dataset = read([{"messages": messages} for messages in TALKS], tokenizer)
    with_chat_template(tokenizer).save(tmp_path / "saved")
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert len(dataset) == len(TALKS)
    for number, messages in enumerate(TALKS):
        expected = reference.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
        ids, mask, count = expected["input_ids"], expected["assistant_masks"], len(dataset[number])
        assert (dataset[number].tolist(), dataset.replies(number).tolist()) == (ids[:count], mask[:count])
        assert reference.decode(ids[count:]) == ("\n" if template and not spaces else "<unk>" if template else "")
        assert not any(mask[count:])
    assert (dataset[0][0] == tokenizer.bos_id) == (spaces and not template)


@pytest.mark.parametrize(
    ("template", "end"), [(None, "<|endoftext|>"), (CHATML, "<|im_end|>"), (AWKWARD, "<|endoftext|>")]
)
def test_each_reply_follows_the_very_prompt_that_the_server_makes(read, prose, template, end):
    tokenizer = make_tokenizer(prose, template)
    messages = talk("Say it", "the <|token|>", "More", "\n\n  the rest", "Last", "")
    dataset = read([{"messages": messages}], tokenizer)
    config = ModelConfig(family="gpt", layers=1, hidden=8, heads=1, context=999, vocab=tokenizer.vocab_size)
    server = InputProcessor(config, with_chat_template(tokenizer), 999)
    found = [reply for number in range(len(dataset)) for reply in replies_of(dataset, number)]
    for position, (prompt, reply) in zip((1, 3, 5), found, strict=True):
        assert prompt == server.conversation(messages[:position], "messages")
        assert tokenizer.decode(reply) == messages[position]["content"] + "\n" * (template == AWKWARD) + end
        assert [token for token in reply if tokenizer.is_special(token)] == [ChatFormat(tokenizer).end_id]
    assert len(dataset) == 3 or template != AWKWARD


def test_every_spelling_of_an_example_gives_the_same_tokens(read):
    user, assistant = talk("one\ntwo", "three")
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    expected = replies_of(read([{"messages": [user, assistant]}]), 0)
    for record, keys in [
        *(({"prompt": "one\ntwo", key: "three", "id": 4}, {}) for key in ("reply", "completion", "response")),
        ({"prompt": [user], "completion": [assistant]}, {}),
        ({"messages": [{"role": "User", "content": parts}, {**assistant, "tool_calls": None}, user]}, {}),
        ({"text": "one\ntwo", "summary": "three"}, {"prompt": "text", "reply": "summary"}),
        ({"text": "other", "turns": [user, assistant]}, {"messages": "turns"}),
    ]:
        assert replies_of(read([record], **keys), 0) == expected
    both = [{"text": "a", "prompt": "b", "reply": "c"}]
    assert (read(both).holds_examples, read(both, text="text").holds_examples) == (True, False)
    instructed = read([{"messages": [{"role": "developer", "content": "Hm"}, user, assistant]}])
    assert replies_of(read([{"system": "Hm", "prompt": "one\ntwo", "reply": "three"}]), 0) == replies_of(instructed, 0)


@pytest.mark.parametrize("key", ["input", "context"])
def test_an_instruction_keeps_what_it_is_about(read, key):
    records = [{"instruction": "Add.", key: about, "output": "4"} for about in ("2 and 2", "")]
    pairs = [{"prompt": prompt, "reply": "4"} for prompt in ("Add.\n\n2 and 2", "Add.")]
    assert read(records, prompt="instruction", reply="output").tokens.tolist() == read(pairs).tokens.tolist()


def test_a_reply_of_weight_0_is_only_context(read):
    messages = talk("a", "b", "c", "d")
    both = replies_of(read([{"messages": messages}]), 0)
    messages[1]["weight"] = 0
    assert replies_of(read([{"messages": messages}]), 0) == both[1:]


def test_a_file_as_windows_saves_it(read, small_tokenizer, tmp_path):
    records = [{"messages": messages} for messages in TALKS]
    text = "\r\n" + "\r\n \r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    for name, data in [("a.txt", text.encode("utf-8-sig")), ("a.jsonl.gz", gzip.compress(text.encode("utf-16")))]:
        (tmp_path / name).write_bytes(data)
        assert IndexedDataset(prepare(tmp_path / name, small_tokenizer, tmp_path)).identity == read(records).identity


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"mesages": []}, "no key 'messages'. Did you mean 'mesages'"),
        ({"messages": "hello"}, "should be a list"),
        ({"messages": talk("alone")}, "no reply to learn"),
        ({"messages": [{"speaker": "human", "value": "a"}]}, "messages.0 should be like"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
        ({"messages": talk("a", None)}, "messages.1.content should be a string, but is null"),
        ({"messages": talk("a", "\ud800")}, "surrogate"),
        ({"messages": talk([{"type": "image_url"}], "b")}, "not text"),
        ({"messages": [*talk("a"), {"role": "assistant", "tool_calls": [{}]}]}, "a tool call in messages.1"),
        ({"messages": [*talk("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, "weight should be 1"),
        ({"messages": talk("Psst", "b")}, r"refuses them \(no secrets\)"),
    ],
)
def test_a_bad_example_is_named(read, small_tokenizer, record, message):
    strict = "{% if messages[0].content == 'Psst' %}{{ raise_exception('no secrets') }}{% endif %}" + AWKWARD
    with pytest.raises(MtnlgError, match=f"line 2: .*{message}"):
        read([{"messages": TALKS[0]}, record], small_tokenizer.with_chat_template(strict))


def test_a_template_whose_cue_differs_from_its_history_is_refused(read, small_tokenizer):
    thinking = small_tokenizer.with_chat_template(AWKWARD + "{% if add_generation_prompt %}<think>{% endif %}")
    with pytest.raises(MtnlgError, match="prompts that it never saw"):
        read([{"messages": TALKS[0]}], thinking)


def test_the_command_makes_a_dataset_that_only_its_template_may_use(save, tmp_path, capsys):
    path, out = save([{"q": "a b", "a": "c"}, {"q": 5, "a": "d"}]), tmp_path / "set"
    options = "--prompt-key q --reply-key a --skip-bad --train-vocab 257"
    with pytest.raises(SystemExit, match="0"):
        main(["tokenize", str(path), "--out", str(out), *options.split()])
    summary = capsys.readouterr().out
    assert all(part in summary for part in ("Examples   1\n", "Replies    2 tokens", "1 bad", "line 2"))
    tokenizer = Tokenizer.load(f"{out}.tokenizer")
    assert prepare(out, tokenizer, tmp_path) == prepare(out, with_chat_template(tokenizer), tmp_path) == out
    with pytest.raises(MtnlgError, match="another chat template"):
        prepare(out, tokenizer.with_chat_template(AWKWARD), tmp_path)


def test_the_cache_and_a_new_vocabulary_follow_the_examples(read, save, small_tokenizer, tmp_path):
    records = [{"prompt": "xyzzy xyzzy", "reply": "plugh"}]
    assert read(records).identity != read(records, small_tokenizer.with_chat_template(AWKWARD)).identity
    assert read(records).identity != read(records, prompt="reply", reply="prompt").identity
    learned = train_vocabulary([save(records)], 300, tmp_path)
    assert [len(learned.encode(word)) for word in ("xyzzy", "plugh", "reply")] == [1, 1, 5]


def test_format_version_2_opens():
    dataset = IndexedDataset(Path(__file__).parents[1] / "fixtures/dataset-v2/tiny")
    assert replies_of(dataset, 0) == [([1, 2], [3, 0])]
    assert replies_of(dataset, 1) == [([4], [299, 0]), ([4, 299, 0, 5], [0])]


@pytest.fixture
def numbered(tmp_path):
    """Example n has the prompt 2n, repeated, and the reply 2n + 1, repeated. The longest has 33 tokens."""
    rng = random.Random(3)
    sizes = [(20, 13)] + [(rng.randint(1, 12), rng.randint(1, 8)) for _ in range(199)]
    with DatasetWriter(tmp_path / "set", "", 500, 0, "format") as writer:
        for number, (prompt, reply) in enumerate(sizes, 1):
            writer.add_example([[2 * number] * prompt, [2 * number + 1] * reply])
    return tmp_path / "set", sizes


@pytest.mark.parametrize("packed", [False, True])
def test_an_epoch_scores_each_reply_once_and_keeps_each_example_whole(numbered, packed):
    prefix, sizes = numbered
    blend = Blend([prefix], [1], 32, 1, 0.1, packed=packed, spread=False)
    training, validation = blend.next_batch(blend.sources[0].training_windows), blend.validation()
    for samples, numbers in ((training, range(1, 181)), (validation, range(181, 201))):
        rows = blend.rows(samples)
        scored = rows.targets != UNSCORED
        assert sorted(rows.targets[scored]) == [2 * n + 1 for n in numbers for _ in range(sizes[n - 1][1])]
        assert (rows.inputs[scored] // 2 == rows.targets[scored] // 2).all()
        assert ((np.diff(rows.inputs // 2) != 0) == np.diff(rows.documents)).all()
    fewest = sum(map(sum, sizes[:180])) / 33
    assert len(training) < 1.05 * fewest if packed else len(training) == 180
    with pytest.raises(MtnlgError, match=f"saved with isolate_documents {packed}"):
        Blend([prefix], [1], 32, 1, 0.1, packed=not packed).restore(blend.state())


def test_the_held_out_examples_are_spread_over_the_file(numbered):
    blend = Blend([numbered[0]], [1], 32, 1, 0.1)
    held, trained = (blend.tokens(samples)[:, 0] // 2 - 1 for samples in (blend.validation(), blend.next_batch(180)))
    assert sorted(held // 10) == list(range(20))
    assert sorted([*held, *trained]) == list(range(200))


def test_a_long_example_is_refused_or_counted_but_never_cut(numbered):
    with pytest.raises(MtnlgError, match=r"1 of 200 examples do not fit .* number 1, .* needs 32.*skip_long"):
        Blend([numbered[0]], [1], 31, 1, 0)
    blend = Blend([numbered[0]], [1], 31, 1, 0, skip_long=[0])
    assert "1 left out as too long" in blend.sources[0].summary
    assert set(blend.tokens(blend.next_batch(199))[:, 0]) == set(range(4, 402, 2))
