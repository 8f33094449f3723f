"""What a recipe gets for the keys that it leaves out, and its validation data and special tokens."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.parallel.sharding import HEAD_OUTPUT, TOKEN_EMBEDDING
from mtnlg_data.blend import UNSCORED
from mtnlg_train.config import defaults
from mtnlg_train.config.lr_schedule import plan_step
from mtnlg_train.config.recipe_file import find_recipe, read_recipe
from mtnlg_train.initial_weights import initial_weights
from mtnlg_train.job import plan_job
from mtnlg_train.run.folder import RunFolder
from support import tiny
from support.launches import finished

TEXTS = "data=[big.txt,small.txt]"


def chats(name, replies):
    Path(name).write_text("".join(json.dumps({"prompt": f"{n}?", "reply": x}) + "\n" for n, x in enumerate(replies)))


def plan(arguments, run=None):
    words = ["model=base", "data=chats.jsonl", "data_cache=cache", *arguments.split()]
    return plan_job(read_recipe(find_recipe("chat"), words), run and RunFolder(Path(run)))


def reference_loss(folder, blend, samples):
    """transformers' loss on each example, or window of text, alone."""
    import transformers

    model, losses = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    for inputs, targets, documents in zip(*map(torch.from_numpy, blend.rows(samples)), strict=True):
        for part in (documents == number for number in documents[targets != UNSCORED].unique()):
            logits, scored = model(inputs[part][None]).logits[0], targets[part] != UNSCORED
            losses += torch.nn.functional.cross_entropy(
                logits[scored], targets[part][scored], reduction="none"
            ).tolist()
    return sum(losses) / len(losses)


@pytest.fixture(autouse=True)
def files(shop, tmp_path, monkeypatch):
    """A pretrained Llama with a long context, as chat models have."""
    monkeypatch.chdir(tmp_path)
    config = shutil.copytree(shop.path / "llama", tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 8192}))
    Path("big.txt").write_text(tiny.TEXT[:9000], encoding="utf-8")
    Path("small.txt").write_text(tiny.TEXT[9000:9400], encoding="utf-8")
    chats("chats.jsonl", ["yes " * (1 + n % 9) for n in range(1000)])


def test_sources_without_weights_count_by_size_so_that_an_epoch_sees_everything_once():
    job = plan(f"{TEXTS} context=16 batch=50")
    blend, seen, tokens = job.blend(), Counter(), 0
    for step in range(1, job.recipe.steps + 1):
        planned = plan_step(job.recipe, step, tokens, job.token_limit)
        seen.update(sample[:2] for sample in blend.next_batch(planned.batch))
        tokens = planned.tokens
    assert planned.batch < 50
    assert seen == {(n, w): 1 for n, source in enumerate(blend.sources) for w in range(source.training_windows)}
    big, small = (source.training_windows for source in blend.sources)
    assert (
        job.notes[-1] == f"small.txt: {100 * small / (big + small):.3g}% of the blend, 1.00 epochs; {small} sequences"
    )


def test_beside_weights_the_sources_without_one_average_1():
    job = plan("data=[big.txt,small.txt,chats.jsonl] data.2.weight=6 context=64")
    big, small, _ = (source.training_windows for source in job.blend().sources)
    assert job.weights == pytest.approx((2 * big / (big + small), 2 * small / (big + small), 6), rel=1e-5)
    assert plan(f"{TEXTS} context=16 data.0.weight=3").weights == (3, 1)


def test_a_curated_corpus_counts_by_its_size_and_keeps_its_own_ratios():
    Path("corpus").mkdir()
    for name, start in (("a", 0), ("b", 1000)):
        Path(f"corpus/{name}.jsonl").write_text(json.dumps({"text": tiny.TEXT[start : start + 1000]}))
    sources = [{"name": "a", "weight": 3}, {"name": "b", "weight": 1}]
    Path("corpus/blend.json").write_text(json.dumps({"version": 1, "tokenized": False, "sources": sources}))
    assert plan("data=corpus context=16").weights == (3, 1)
    job = plan("data=[corpus,big.txt] context=16")
    a, b, big = (source.training_windows for source in job.blend().sources)
    assert job.weights == (0.75 * (a + b), 0.25 * (a + b), big)


@pytest.mark.parametrize("longest", [1, 1500])
def test_a_step_of_fine_tuning_holds_a_few_examples_on_any_layout(longest):
    chats("chats.jsonl", ["yes " * (1 + n % 9) for n in range(999)] + ["yes " * longest])
    job = plan("epochs=3")
    recipe, needed = job.recipe, job.blend().sources[0].dataset.document_lengths().max() - 1
    assert needed <= recipe.context <= max(128, needed + 63)
    assert 3 * 990 / recipe.steps == pytest.approx(defaults.EXAMPLES_PER_STEP, rel=0.3)
    assert (recipe.lr, recipe.weight_decay) == (defaults.PRETRAINED_LR, defaults.TUNING_WEIGHT_DECAY)
    assert recipe.warmup_steps == recipe.steps // defaults.TUNING_WARMUP_DIVISOR
    assert plan("epochs=3 dp=7 micro_batch=5 tp=2").record.settings == job.record.settings
    assert not any("too few" in note for note in job.notes)


def test_a_folder_is_one_source_and_its_unread_keys_are_named():
    Path("parts").mkdir()
    for name in ("a", "b"):
        records = [{"prompt": f"{name}{n}", "reply": "yes", "score": n} for n in range(20)]
        Path(f"parts/{name}.json").write_text(json.dumps(records))
    folder, glob = plan("data=parts"), plan("data=parts/*.json")
    assert folder.datasets == glob.datasets and "39 examples" in folder.notes[-1] and "score" in folder.notes[-1]
    with pytest.raises(MtnlgError, match="so it would be trained on"):
        plan("data=parts validation_data=parts/b.json")


def test_a_glob_of_datasets_has_a_source_for_each():
    texts = plan(f"{TEXTS} context=16")
    assert sorted(plan("data=cache/*.bin context=16").weights) == sorted(texts.weights)


def test_given_keys_win_and_too_few_steps_are_pointed_out():
    job = plan("context=8192 batch=16 lr=1e-3 weight_decay=0.2")
    assert (job.recipe.lr, job.recipe.weight_decay, job.recipe.examples_per_sequence) == (1e-3, 0.2, None)
    assert "only 1 optimizer step, which is too few" in job.notes[0]


def test_text_gets_a_gentle_rate_only_from_pretrained_weights():
    recipe = plan("data=big.txt").recipe
    assert (recipe.lr, recipe.context, recipe.batch) == (defaults.PRETRAINED_LR, 1024, 16)
    recipe = plan("model=gpt2-124m tokenizer=base").recipe
    assert (recipe.lr, recipe.context, recipe.batch, recipe.weight_decay) == (3e-4, 1024, 16, 0.1)


def test_a_folder_of_splits_serves_as_data_and_as_validation_data():
    Path("set").mkdir()
    for split, count in {"train": 30, "dev": 7, "test": 5}.items():
        chats(f"set/{split}.jsonl", [split] * count)
    notes = "\n".join(plan("data=set validation_data=set").notes)
    assert "; 30 examples" in notes and "validation; 7 examples" in notes and "another split: set/dev.jsonl" in notes


def test_validation_data_is_all_scored_and_nothing_else_is_held_out():
    chats("dev.jsonl", ["no " * 80] * 90)
    job = plan("validation_data=dev.jsonl")
    blend = job.blend()
    assert "1,000 examples" in job.notes[-2] and "0 held out" in job.notes[-2]
    assert [sample.source for sample in blend.validation(job.recipe.validation_samples)] == [1] * 90
    blend = plan("data=big.txt validation_data=small.txt context=16").blend()
    ids = tiny.tokenizer().encode(tiny.TEXT[9000:9400])
    windows = [ids[start : start + 17] for start in range(0, len(ids) - 16, 16)]
    assert sorted(blend.tokens(blend.validation()).tolist()) == sorted(windows)
    with pytest.raises(MtnlgError, match=r"small\.txt has .* for one sample"):
        plan("data=big.txt validation_data=small.txt")


def test_a_new_tokens_rows_are_the_mean_of_its_spelling_in_every_shard():
    job = plan("special_tokens=[<SQL>,</SQL>]")
    before, after = find_model("base").weights(), initial_weights(job)
    assert (job.config.vocab, job.tokenizer.encode("<SQL></SQL>")) == (303, [301, 302])
    for name in (TOKEN_EMBEDDING, HEAD_OUTPUT):
        old = before.read(name)
        new = [old[tiny.tokenizer().encode(token)].mean(0) for token in ("<SQL>", "</SQL>")]
        expected = torch.cat([old, torch.stack(new)])
        for rows in (range(303), range(150, 302), range(302, 303)):
            assert after.read(name, (rows, range(old.shape[1]))).equal(expected[rows.start : rows.stop])
    scratch = plan("model=gpt2-124m tokenizer=base special_tokens=<SQL>")
    assert (scratch.config.vocab, scratch.tokenizer.vocab_size) == (50257, 302)


@pytest.mark.slow
def test_the_chat_recipe_trains_new_tokens_on_more_ranks_than_sequences_then_resumes_and_exports(shop, tmp_path):
    import transformers

    from mtnlg_convert.cli import main as convert

    chats("chats.jsonl", [f"<SQL>{'yes ' * (n % 3)}" for n in range(40)] + ["yes " * 100])
    chats("dev.jsonl", ["<SQL>no", "no no"])
    keys = "model=base data=chats.jsonl data_cache=cache validation_data=dev.jsonl special_tokens=<SQL> steps=4"
    here = f"os.chdir({str(tmp_path)!r})"
    finished(shop, tmp_path / "run", f"{keys} stop_at=2 --tp 2 --dp 2", here, recipe="chat")
    resumed = finished(shop, tmp_path / "run", keys, here, recipe="chat")
    assert "from step 2" in resumed.output
    with pytest.raises(SystemExit, match="0"):
        convert(["run", "hf", "--to", "hf"])
    assert transformers.AutoTokenizer.from_pretrained("hf").encode("<SQL>", add_special_tokens=False) == [301]
    job = plan(keys, "run")
    blend = job.blend()
    assert job.recipe.batch == 1 and 301 in blend.tokens(blend.validation())
    expected = reference_loss("hf", blend, blend.validation())
    assert resumed.run.metrics[-1]["validation_loss"] == pytest.approx(expected, abs=1e-5)
