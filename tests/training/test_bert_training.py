"""BERT's pre-training and fine-tuning on many ranks, against transformers in one process."""

import contextlib
import functools
import json
import math
import random
import re
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.weights.base import InitialWeights
from mtnlg_train.config.recipe_file import read_recipe
from mtnlg_train.job import plan_job
from mtnlg_train.layers.microbatch import read_samples
from mtnlg_train.run.folder import RunFolder
from support import tiny
from support.berts import TAGS
from support.launches import finished

pytestmark = pytest.mark.slow
SETTINGS = "context=32 steps=4 warmup_steps=2 decay=linear validate_every=2"
RATES = [0.5, 1.0, 0.55, 0.1]  # Of lr.
BETAS, EPS, DECAY, CLIP = (0.8, 0.95), 1e-6, 0.2, 0.5  # Those of the `shop` fixture's recipe.
LAMB = f"model=bert {SETTINGS} optimizer=lamb lr=1e-2 min_lr=1e-3"
TUNING = f"{SETTINGS} validation_fraction=0.01 validation_samples=100"
DROPOUT = "dropout=0.2 attention_dropout=0.3"
HEADS = {
    "bert": ("ForPreTraining", {}),
    "classify": ("ForSequenceClassification", {"id2label": dict(enumerate(["yes", "no", "maybe"]))}),
    "regress": ("ForSequenceClassification", {"num_labels": 1}),
    "span": ("ForQuestionAnswering", {}),
    "tag": ("ForTokenClassification", {"id2label": dict(enumerate(TAGS))}),
}
WORDS = re.findall(r"[a-z]+", tiny.TEXT[:20_000])


@pytest.fixture(scope="module")
def bert(shop):
    """The `shop` fixture, with BERTs and labelled files in it."""
    for name, (head, fields) in HEADS.items():
        tiny.save_hf_bert(shop.path / name, head, **fields)
    draw = random.Random(0)

    def text(most):
        return " ".join(draw.sample(WORDS, draw.randint(2, most)))

    def paragraph():
        context = text(25)
        answer = " ".join(context.split()[draw.randrange(context.count(" ")) :][:2])
        answers = [{"text": answer, "answer_start": context.index(answer)}]
        return {"context": context, "qas": [{"question": text(3), "answers": answers}]}

    for name, count in (("train", 20), ("dev", 7)):
        rows = [f"{text(8)}\t{text(5)}\t{['yes', 'no', 'maybe'][n % 3]}\t{draw.random():.3f}" for n in range(count)]
        (shop.path / f"{name}.tsv").write_text("\n".join(["sentence1\tsentence2\tlabel\tscore", *rows]))
        questions = {"data": [{"paragraphs": [paragraph() for _ in range(count)]}]}
        (shop.path / f"{name}.json").write_text(json.dumps(questions))
        # Some are longer than the context.
        sentences = ([f"{word} {draw.choice(TAGS)}" for word in text(25).split()] for _ in range(count))
        (shop.path / f"{name}.conll").write_text("\n\n".join(map("\n".join, sentences)))
    return shop


def blend_of(shop, arguments):
    with contextlib.chdir(shop.path):
        return plan_job(read_recipe(Path("recipe.yaml"), arguments.split()), None).blend()


def load(shop, name):
    import transformers

    kind = getattr(transformers, f"Bert{HEADS[name][0]}")
    return kind.from_pretrained(shop.path / name, attn_implementation="eager").eval()


def forward(model, items):
    """One padded batch, with the loss that transformers itself computes."""

    def padded(rows, fill=0):
        return pad_sequence([torch.as_tensor(row).long() for row in rows], batch_first=True, padding_value=fill)

    inputs = {
        "input_ids": padded(item.ids for item in items),
        "attention_mask": padded(torch.ones(len(item.ids)) for item in items),
        "token_type_ids": padded(torch.arange(len(item.ids)) >= item.boundary for item in items),
    }
    if len(items[0].tags):
        return model(**inputs, labels=padded((item.tags for item in items), -100))
    targets = torch.tensor([item.target for item in items])
    if hasattr(model, "qa_outputs"):
        return model(**inputs, start_positions=targets[:, 0], end_positions=targets[:, 1])
    if hasattr(model, "classifier"):
        return model(**inputs, labels=targets[:, 0].float() if model.num_labels == 1 else targets[:, 0].long())
    words = torch.full_like(inputs["input_ids"], -100)
    for row, item in zip(words, items, strict=True):
        row[item.masked] = torch.from_numpy(item.originals)
    return model(**inputs, labels=words, next_sentence_label=targets[:, 0])


def loss_of(model, items):
    if hasattr(model, "qa_outputs"):  # transformers would count padding among the places where an answer may start.
        return torch.stack([forward(model, [item]).loss for item in items]).mean()
    return forward(model, items).loss


@functools.cache
def plain_lamb(shop):
    """Algorithm 2 of arXiv 1904.00962, on each of transformers' matrices. Vectors get Adam's step."""
    model, blend = load(shop, "bert"), blend_of(shop, LAMB)
    moments = {p: (torch.zeros_like(p), torch.zeros_like(p)) for p in model.parameters()}
    steps = []
    for step, rate in enumerate(RATES, 1):
        model.zero_grad()
        loss = loss_of(model, read_samples(blend, blend.next_batch(8)).items)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        with torch.no_grad():
            for weight, (mean, square) in moments.items():
                mean.lerp_(weight.grad, 1 - BETAS[0])
                square.lerp_(weight.grad**2, 1 - BETAS[1])
                update = mean / (1 - BETAS[0] ** step) / ((square / (1 - BETAS[1] ** step)).sqrt() + EPS)
                if weight.ndim == 2:
                    update += DECAY * weight
                    update *= weight.norm() / update.norm()
                weight -= 1e-2 * rate * update
            held_out = loss_of(model, read_samples(blend, blend.validation(5)).items)
        weights = {key: p.detach().clone() for key, p in model.named_parameters()}
        steps.append({"loss": loss.item(), "grad_norm": norm.item(), "validation_loss": held_out.item()} | weights)
    return steps


def worst(found, expected, keys):
    return max(
        abs(line[key] / wanted[key] - 1)
        for line, wanted in zip(found, expected, strict=True)
        for key in keys
        if key in line
    )


@pytest.mark.parametrize(
    "layout",
    ["--tp 2 --pp 2 --dp 2", "--tp 2 --dp 2 zero=3 sequence_parallel=true recompute=full micro_batch=4"],
)
def test_lamb_pre_training_matches_a_plain_lamb_in_loss_and_weights(bert, layout):
    run, expected, start = bert.finished(f"{LAMB} {layout}"), plain_lamb(bert), load(bert, "bert").state_dict()
    assert run.column("lr") == pytest.approx([1e-2 * rate for rate in RATES])
    assert all(line["loss"] == pytest.approx(line["mask_loss"] + line["pair_loss"]) for line in run.metrics)
    figures = worst(run.metrics, expected, ["loss", "grad_norm", "validation_loss"])
    ours, theirs = run.tensors(4), expected[-1]
    # A key's bias has no gradient but rounding, which Adam magnifies.
    keys = [key for key in start if key in theirs and not key.endswith("key.bias")]
    weights = max((ours[key] - theirs[key]).norm() / (theirs[key] - start[key]).norm() for key in keys)
    print(f"\n{layout}: loss and norm {figures:.1e}, weights {weights:.1e} of their change")
    assert figures < 1e-4
    assert weights < 2e-3


def test_in_bf16_with_zero_1_each_whole_matrix_moves_by_lr_times_its_norm(bert):
    run = bert.finished(f"{LAMB} --tp 2 --dp 2 precision=bf16 stop_at=2")
    before, after = run.tensors(1), run.tensors(2)
    ratios = {key: ((after[key] - before[key]).norm() / before[key].norm()).item() for key in before}
    matrices = {key: ratio for key, ratio in ratios.items() if before[key].ndim == 2}
    assert sum(".query." in key for key in matrices) == 3
    assert matrices == pytest.approx(dict.fromkeys(matrices, 1e-2), rel=1e-4)
    # A ratio for each rank's part would pass that too. This is the direction, from the saved moments.
    means, squares = run.tensors(2, "exp_avg"), run.tensors(2, "exp_avg_sq")
    for key in matrices:
        update = means[key] / (1 - BETAS[0] ** 2) / ((squares[key] / (1 - BETAS[1] ** 2)).sqrt() + EPS)
        update += DECAY * before[key]
        torch.testing.assert_close(
            after[key], before[key] - 1e-2 * before[key].norm() / update.norm() * update, rtol=0, atol=1e-6
        )
    blend = blend_of(bert, LAMB)
    loss = loss_of(load(bert, "bert"), read_samples(blend, blend.next_batch(8)).items)
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=2e-2)


def require_gradients(run, model, loss):
    """Of the first step."""
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    assert (run.metrics[0]["loss"], run.metrics[0]["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-5)
    found = run.clipped_gradients(1)
    for key, parameter in model.named_parameters():
        assert (found[key] - parameter.grad).norm() < 1e-4 * parameter.grad.norm() + 1e-6, key


MASKED_COUNTS = """
import itertools, numpy
from mtnlg_data.bert.sample import BertSample
from mtnlg_train import read_ahead
from mtnlg_train.layers.microbatch import EncoderMicroBatch

def passage(number):
    ids, places = numpy.arange(20 + number, 40 + 3 * number), numpy.arange(1, 1 + (0, 1, 2, 12)[number])
    return BertSample(ids, 9, (number % 2,), places, ids[places] + 50)

def read(blend, samples):
    items = [passage(number) for number in range(4)][rank() :: 4 // len(samples)]
    return EncoderMicroBatch(items, list(range(len(items))))
"""


@pytest.mark.parametrize("layout", ["micro_batch=4", "micro_batch=1 --dp 2 zero=2"])
def test_the_loss_is_divided_once_by_all_the_masked_tokens(bert, tmp_path, layout):
    arguments = f"model=bert {SETTINGS} stop_at=1 batch=4 validation_fraction=0 {layout}"
    run = finished(bert, tmp_path, arguments, f"{MASKED_COUNTS}\nread_ahead.read_samples = read").run
    exec(MASKED_COUNTS, made := {})
    model = load(bert, "bert")
    require_gradients(run, model, loss_of(model, [made["passage"](number) for number in range(4)]))


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        ("classify", "--tp 2 --dp 2 data=train.tsv validation_data=dev.tsv"),
        ("regress", "data=train.tsv data.0.label_key=score validation_data=dev.tsv"),
        ("span", "--tp 2 --pp 2 interleave=2 sequence_parallel=true data=train.json validation_data=dev.json"),
        ("tag", "--pp 2 --dp 2 data=train.conll validation_data=dev.conll"),
    ],
)
def test_fine_tuning_has_transformers_gradients_and_scores_each_example_once(bert, task, layout):
    arguments = f"model={task} task={task} {TUNING} lr=0 min_lr=0 stop_at=1 {layout}"
    run, model = bert.finished(arguments), load(bert, task)
    blend = blend_of(bert, re.sub(r"--(\w+) ", r"\1=", arguments))
    require_gradients(run, model, loss_of(model, read_samples(blend, blend.next_batch(8)).items))
    assert "random weights" not in run.output

    held_out, line = blend.validation(), run.metrics[0]
    items = read_samples(blend, held_out).items
    assert line["validation_loss"] == pytest.approx(loss_of(model, items).item(), rel=1e-5)
    if task in ("span", "tag"):
        assert len(items) > 7
        outputs = [forward(model, [item]) for item in items]
        rows = (x.logits[0] if task == "tag" else torch.cat([x.start_logits, x.end_logits]).T for x in outputs)
        logits = [each.detach().numpy() for each in rows]
        (source,) = blend.sources
        expected = source.metrics([source.predict(s.window, x) for s, x in zip(held_out, logits, strict=True)])
    else:
        assert len(items) == 7
        logits, targets = forward(model, items).logits.detach(), torch.tensor([item.target[0] for item in items])
        if task == "classify":
            expected = {"acc": (logits.argmax(1) == targets).float().mean().item()}
        else:
            expected = {"pearson": torch.corrcoef(torch.stack([logits[:, 0], targets]))[0, 1].item()}
    assert any(expected.values())
    for name, value in expected.items():
        assert line[f"validation_{name}"] == pytest.approx(value, abs=1e-5)
        assert f"{name} {value:.3f}"[:-1] in run.output


def test_a_new_head_starts_at_random_and_epochs_resume_on_another_layout(bert, tmp_path):
    arguments = f"model=bert task=classify data=train.tsv context=32 epochs=1.5 validation_fraction=0.2 {DROPOUT}"
    whole = bert.finished(f"{arguments} --tp 2")
    assert "does not train them: head.transform, head.transform_norm, head.output, head.pair\n" in whole.output
    assert "random weights: head.classify\n" in whole.output
    assert whole.column("step") == [1, 2, 3]  # 1.5 x 16 examples, 8 at a time.
    config = find_model(whole.path).config
    assert (config.tasks, config.labels) == (("classify",), ("maybe", "no", "yes"))
    first, trained = whole.tensors(1), load(bert, "bert").state_dict()
    initial = InitialWeights(config, 7).read("head.classify.weight")
    torch.testing.assert_close(first["classifier.weight"], initial, rtol=0, atol=1e-3)
    torch.testing.assert_close(
        first["bert.pooler.dense.weight"], trained["bert.pooler.dense.weight"], rtol=0, atol=1e-3
    )

    bert.train(tmp_path, f"{arguments} stop_at=1")
    resumed = bert.train(tmp_path, f"{arguments} --pp 2 micro_batch=4")
    for key in ("loss", "grad_norm", "lr"):
        assert resumed.column(key) == pytest.approx(whole.column(key), rel=1e-4)
    assert resumed.metrics[-1]["validation_loss"] == pytest.approx(whole.metrics[-1]["validation_loss"], rel=1e-4)

    with contextlib.chdir(bert.path), pytest.raises(MtnlgError, match=r"dev\.tsv is not in the run's data"):
        plan_job(read_recipe(Path("recipe.yaml"), [*arguments.split(), "data=dev.tsv"]), RunFolder(resumed.path))


def test_pre_training_resumes_bit_for_bit(bert, tmp_path):
    arguments = f"{LAMB} {DROPOUT} precision=bf16 micro_batch=4"
    whole = bert.finished(arguments)
    bert.train(tmp_path, f"{arguments} stop_at=2")
    resumed = bert.train(tmp_path, arguments)
    assert resumed.column("loss") == whole.column("loss")
    ours, theirs = resumed.tensors(4), whole.tensors(4)
    assert all(ours[key].equal(theirs[key]) for key in theirs)


def test_verify_passes_lamb_with_dropout_and_fails_a_ratio_of_each_ranks_part(bert, tmp_path):
    arguments = f"--verify {LAMB} {DROPOUT} --tp 3 recompute=selective sequence_parallel=true steps=2"
    assert "matches plain torch" in finished(bert, tmp_path, arguments).output
    fault = """
        from mtnlg.parallel.groups import DistributedGroup
        whole = DistributedGroup.all_reduce
        def partly(group, tensor, *more):
            if (tensor.dtype, tensor.ndim) != (torch.float64, 2):
                whole(group, tensor, *more)
        DistributedGroup.all_reduce = partly
    """
    output = finished(bert, tmp_path, f"--verify {LAMB} --tp 2 steps=1 warmup_steps=1", fault, status=1).output
    assert [line.split()[:2] for line in output.splitlines() if "MISMATCH" in line] == [["matrix", "update"]]


def test_verify_allows_for_the_rounding_of_large_scores(bert, tmp_path):
    rows = [f"{word} {WORDS[place + 1]},{300.5 + 37 * place}" for place, word in enumerate(WORDS[:20])]
    (tmp_path / "prices.csv").write_text("\n".join(["text,label", *rows]))
    arguments = f"--verify model=regress task=regress data={tmp_path}/prices.csv {TUNING} --tp 2"
    assert "matches plain torch" in finished(bert, tmp_path / "run", arguments).output


def test_the_shipped_phases_chain_from_a_new_vocabulary_to_squad(bert, tmp_path):
    def train(recipe, arguments):
        sizes = "batch=4 micro_batch=2 steps=2 warmup_steps=1"
        launch = finished(bert, bert.path / "runs" / recipe, f"{sizes} {arguments}", recipe=recipe)
        return launch.run, launch.output

    (tmp_path / "text.txt").write_text(tiny.TEXT[:30_000], encoding="utf-8")
    text = f"data={tmp_path}/text.txt data_cache=cache validation_samples=2"
    model = 'model={"family":"bert","layers":2,"hidden":32,"heads":2,"context":512}'
    train("bert-phase1", f'{text} {model} tokenizer={{"train":500}}')
    second, output = train("bert-phase2", text)
    assert "from runs/bert-phase1" in output
    assert "4 x up to 512 tokens" in output
    assert find_model(second.path).tokenizer().token(499)
    assert second.metrics[0]["mask_loss"] == pytest.approx(math.log(500), abs=0.2)

    files = [tiny.shared_data(f"squad/{name}.json.gz") for name in ("train-v1.1-part", "dev-v1.1")]
    squad = f"model=runs/bert-phase2 data={files[0]} validation_data={files[1]} validation_samples=5"
    tuned, output = train("bert-squad", squad)
    assert "and 5 in" in output
    assert tuned.metrics[-1].keys() >= {"validation_exact_match", "validation_f1"}
