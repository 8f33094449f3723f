"""A Hugging Face folder's tokenizer is the one that transformers makes of it, and is resolved only once."""

import base64
import functools
import io
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from mtnlg.errors import MtnlgError
from mtnlg.text import auto_tokenizer, tokenizer_cache
from mtnlg.text.chat_template import ChatTemplate
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.dataset_cache import require_same_tokenizer
from mtnlg_data.indexed_dataset import DatasetWriter, IndexedDataset
from support import tiny

TEXTS = [
    "Hello World, it's  1234.50!\n\n\tCafe\u0301 naïve 日本🙂",
    " the<|open|> value <SQL>of</s> a<img> [MASK] Covid <|endoftext|>x ",
    "",
]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ image_token }}{{ m.content }}{{ eos_token }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    return tmp_path / "cache" / "mtnlg" / "tokenizers"


@pytest.fixture
def folder(tmp_path):
    """A GPT-2 folder with the tiny tokenizer."""
    tiny.tokenizer().save(tmp_path / "model")
    write(tmp_path / "model/config.json", {"model_type": "gpt2"})
    return tmp_path / "model"


@pytest.fixture
def resolutions(monkeypatch):
    calls, resolve = [], auto_tokenizer.resolve
    monkeypatch.setattr(auto_tokenizer, "resolve", lambda folder: calls.append(folder) or resolve(folder))
    return calls


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def edit(path, **fields):
    write(path, json.loads(path.read_text()) | fields)


@functools.cache
def sentencepiece_model():
    model, lines = io.BytesIO(), iter(tiny.TEXT[:20_000].splitlines())
    options = {"model_type": "bpe", "vocab_size": 420, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, minloglevel=2, **options)
    return model.getvalue()


def write_vocabulary(folder, kind, slow_only):
    """Returns the vocabulary's size."""
    folder.mkdir()
    if kind == "tiktoken":
        tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"12"]
        write(
            folder / "tokenizer.model", "".join(f"{base64.b64encode(x).decode()} {i}\n" for i, x in enumerate(tokens))
        )
        return len(tokens)
    if kind == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
        write(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
        backend = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    else:
        ours = tiny.bert_tokenizer() if kind == "wordpiece" else tiny.tokenizer()
        backend = tokenizers.Tokenizer.from_str(ours.serialize()[0])
        backend.model.save(str(folder))
    if not slow_only:
        backend.save(str(folder / "tokenizer.json"))
    return backend.get_vocab_size()


CLASSES = {
    "bytes": {"gpt2": "GPT2Tokenizer", "gpt_neox": "GPTNeoXTokenizer", "llama": "GPT2TokenizerFast", "qwen2": None},
    "sentencepiece": {"llama": "LlamaTokenizer", "mistral": "LlamaTokenizerFast"},
    "wordpiece": {"bert": "BertTokenizer", "distilbert": "DistilBertTokenizer", "megatron-bert": None},
    "tiktoken": {"llama": "PreTrainedTokenizerFast"},
}
SWITCHES = ["add_prefix_space", "add_bos_token", "add_eos_token", "legacy", "do_lower_case", "strip_accents"]


def write_random_folder(folder, rng):
    kind, slow_only = rng.choice([*CLASSES, "bytes", "sentencepiece"]), rng.random() < 0.4
    size = write_vocabulary(folder, kind, slow_only)
    model_type, name = rng.choice(list(CLASSES[kind].items()))
    name = name if slow_only else rng.choice([name, name, "PreTrainedTokenizerFast"])
    settings = {switch: rng.random() < 0.5 for switch in rng.sample(SWITCHES, rng.randrange(5))}
    settings |= {"tokenizer_class": name, "split_special_tokens": rng.random() < 0.1}
    if rng.random() < 0.5:
        settings |= {"eos_token": "</s>", "bos_token": rng.choice(["<s>", None]), "pad_token": "<pad>"}
    if rng.random() < 0.5:
        settings["added_tokens_decoder"] = {
            size + index: {"content": token}
            | {flag: rng.random() < 0.5 for flag in ("special", "lstrip", "rstrip", "normalized", "single_word")}
            for index, token in enumerate(["<|open|>", "covid"])
        }
    elif rng.random() < 0.5:
        write(folder / "added_tokens.json", {"covid": size, "<|open|>": size + 1})
        write(folder / "special_tokens_map.json", {"additional_special_tokens": ["<|open|>"]})
    extras = [("additional_special_tokens", ["<SQL>"]), ("extra_special_tokens", ["<SQL>"])]
    settings |= rng.sample([*extras, ("extra_special_tokens", {"image_token": "<img>"})], rng.randrange(3))
    write(folder / "tokenizer_config.json", settings)
    write(
        folder / "config.json", {"model_type": model_type, "vocab_size": 1000, "num_hidden_layers": rng.randint(1, 9)}
    )
    return kind


@pytest.mark.parametrize("seed", range(48))
def test_random_settings_give_the_ids_and_text_of_transformers(tmp_path, seed):
    kind = write_random_folder(tmp_path / "model", random.Random(seed))
    theirs, ours = AutoTokenizer.from_pretrained(tmp_path / "model"), Tokenizer.load(tmp_path / "model")
    ours.save(tmp_path / "saved")
    # Fresh from a tiktoken file, transformers skips some tokens that it calls plain. Its own saved copy does not.
    theirs.save_pretrained(tmp_path / "theirs")
    decoder = AutoTokenizer.from_pretrained(tmp_path / "theirs") if kind == "tiktoken" else theirs
    for loaded in (ours, Tokenizer.load(tmp_path / "saved")):
        assert (loaded.fingerprint, loaded.vocab_size) == (ours.fingerprint, len(theirs))
        assert theirs.eos_token_id in (None, loaded.eos_id)
        for text in TEXTS:
            for special in (False, True):
                ids = theirs.encode(text, add_special_tokens=special)
                assert loaded.encode(text, special) == ids
                assert loaded.decode(ids, special) == decoder.decode(ids, skip_special_tokens=special)
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(TEXTS).input_ids == theirs(TEXTS).input_ids


def test_a_sentencepiece_model_alone_gives_that_librarys_ids(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    write(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    expected = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model()).encode("the value of 日")
    assert Tokenizer.present_in(tmp_path)
    for name in (tmp_path, tmp_path / "tokenizer.model"):
        assert Tokenizer.load(name).encode("the value of 日", add_special=True) == [1, *expected]


@pytest.mark.parametrize("bos", ["<|endoftext|>", None])
def test_templates_and_their_tokens_are_those_of_transformers(folder, bos):
    edit(folder / "tokenizer_config.json", bos_token=bos, extra_special_tokens={"image_token": "<img>"})
    write(folder / "chat_template.jinja", TEMPLATE)
    write(folder / "additional_chat_templates/tool_use.jinja", "{{ tools[0].name }}" + TEMPLATE)
    theirs, ours = AutoTokenizer.from_pretrained(folder), ChatTemplate(Tokenizer.load(folder).serialize()[1])
    for tools in (None, [{"name": "plot"}]):
        assert ours.render(MESSAGES, tools) == theirs.apply_chat_template(MESSAGES, tools, tokenize=False)


def test_a_role_that_the_model_has_no_row_for_is_left_out(folder):
    edit(folder / "tokenizer_config.json", pad_token="[PAD]")
    assert Tokenizer.load(folder).vocab_size == 302
    edit(folder / "config.json", vocab_size=301)
    assert Tokenizer.load(folder).fingerprint == tiny.tokenizer().fingerprint


def test_ids_made_with_the_file_as_it_stands_are_still_accepted(folder, tmp_path):
    edit(folder / "config.json", model_type="qwen2")
    loaded, before = Tokenizer.load(folder), tiny.tokenizer().fingerprint
    loaded.with_chat_template("x").save(tmp_path / "saved")
    assert Tokenizer.load(folder / "tokenizer.json").fingerprint == before != loaded.fingerprint
    assert loaded.accepts(before) and Tokenizer.load(tmp_path / "saved").accepts(before)
    with DatasetWriter(tmp_path / "set", before, 301, loaded.eos_id) as writer:
        writer.extend([5, 6, loaded.eos_id])
        writer.index_documents([3])
    require_same_tokenizer(IndexedDataset(tmp_path / "set"), loaded)
    assert not loaded.accepts(tiny.bert_tokenizer().fingerprint)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("openai-community/gpt2", "4c889245fed5ca9343ebf6eb33c841f0"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "cb50547bee085eab543bd507c5ab7ca0"),
        ("google-bert/bert-base-uncased", "68aff249b972770e8faf08322e308b92"),
    ],
)
def test_the_fingerprints_that_the_first_release_recorded_are_accepted(name, released):
    assert Tokenizer.load(name).accepts(released)


def test_the_cache_is_keyed_by_what_can_change_the_tokenizer(folder, resolutions, monkeypatch):
    Tokenizer.load(folder)
    edit(folder / "config.json", n_layer=7, eos_token_id=5)
    folder = folder.rename(folder.with_name("moved"))
    Tokenizer.load(folder)
    assert len(resolutions) == 1
    write(folder / "additional_chat_templates/rag.jinja", "x")
    assert Tokenizer.load(folder).chat_template == [{"name": "rag", "template": "x"}]
    monkeypatch.setattr(tokenizer_cache, "version", lambda _: "99")
    Tokenizer.load(folder)
    assert len(resolutions) == 3


def test_our_own_folders_and_named_files_need_no_transformers(folder, tmp_path, resolutions):
    tiny.tokenizer().with_chat_template("x").save(tmp_path / "ours")
    for name in (tmp_path / "ours", folder / "tokenizer.json"):
        assert Tokenizer.load(name).fingerprint == tiny.tokenizer().fingerprint
    assert not resolutions


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x.replace(b":300", b":299")])
def test_a_damaged_entry_is_replaced(folder, cache, damage):
    Tokenizer.load(folder)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert entry.read_bytes() != whole
    assert Tokenizer.load(folder).fingerprint == tiny.tokenizer().fingerprint
    assert entry.read_bytes() == whole


def test_without_a_cache_folder_a_process_resolves_once(folder, tmp_path, resolutions):
    write(tmp_path / "cache", "A file is in the way.")
    assert {Tokenizer.load(folder).fingerprint for _ in range(2)} == {tiny.tokenizer().fingerprint}
    assert len(resolutions) == 1


@pytest.mark.slow
def test_processes_resolve_at_once_and_import_neither_torch_nor_transformers(folder, cache):
    script = (
        "import sys; from mtnlg.text.tokenizer import Tokenizer; "
        "print(Tokenizer.load(sys.argv[1]).fingerprint, {'torch', 'transformers'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, folder]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: subprocess.run(command, capture_output=True, text=True), range(2)))
    assert {(x.stdout, x.stderr) for x in results} == {(f"{tiny.tokenizer().fingerprint} set()\n", "")}
    assert len(list(cache.iterdir())) == 1


def test_a_folders_own_code_is_never_run(folder, tmp_path):
    write(folder / "custom.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["custom.Own", None]})
    assert Tokenizer.load(folder).fingerprint == tiny.tokenizer().fingerprint
    assert not (tmp_path / "ran").exists()


def test_bad_folders_are_explained_and_not_cached(folder, cache):
    write(folder / "tokenizer.json", '{"model":')
    with pytest.raises(MtnlgError, match=r"model does not hold a valid tokenizer \(.*Copy or download it again"):
        Tokenizer.load(folder)
    (folder / "tokenizer.json").rename(folder / "vocab.txt")
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    with pytest.raises(MtnlgError, match="GPT2Tokenizer finds no vocabulary"):
        Tokenizer.load(folder)
    assert not cache.exists()
