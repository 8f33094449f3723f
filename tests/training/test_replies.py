"""Fine-tuning on replies, from a base model to a chat server."""

import json

import pytest
import tokenizers
import torch

from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.blend import UNSCORED
from mtnlg_train.config.recipe_file import read_recipe
from mtnlg_train.job import plan_job
from mtnlg_train.verify.compare import affordable
from support import tiny
from support.servers import Server

REPLIES = {"sky?": "blue", "grass?": "green", "2+2": "4, I think", "hi": "Hello!"}


def talk(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


TALKS = [talk(*pair) for pair in REPLIES.items()]
TALKS += [talk(asked, REPLIES[asked], "again", REPLIES[asked].upper()) for asked in ("sky?", "hi")]


@pytest.fixture
def recipe(shop, tmp_path, monkeypatch):
    monkeypatch.chdir(shop.path)
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in TALKS))
    (tmp_path / "tune.yaml").write_text(
        f"model: gpt2\ndata: [{tmp_path / 'chat.jsonl'}]\ndata_cache: cache\n"
        f"validation_data: {tmp_path / 'chat.jsonl'}\n"
        "steps: 80\nbatch: 4\nmicro_batch: 4\nlr: 1e-2\n"
    )
    return tmp_path / "tune.yaml"


@pytest.mark.slow
def test_a_base_model_learns_replies_and_then_serves_them(shop, recipe, tmp_path):
    import transformers

    job = plan_job(read_recipe(recipe), None)
    rows = job.blend().sources[0].training_windows
    assert rows < len(TALKS)
    run = shop.train(tmp_path / "run", f"batch={rows} micro_batch={rows}", recipe=recipe)
    assert f"6 examples in {rows} sequences" in run.output

    # The first batch is the whole set, packed. transformers takes each example alone, with the saved template.
    model, losses = shop.model("gpt2"), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "checkpoints/step-00000080")
    for messages in TALKS:
        encoded = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
        ids, mask = torch.tensor(encoded["input_ids"]), torch.tensor(encoded["assistant_masks"]).bool()
        each = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        losses += each[mask[1:]].tolist()
    assert run.metrics[0]["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    assert run.metrics[-1]["validation_tokens"] == len(losses)
    assert run.metrics[-1]["validation_loss"] < 0.1

    with Server(run.path) as server:
        for messages in TALKS:
            reply = server.openai.chat.completions.create(model="tiny", messages=messages[:-1], temperature=0)
            assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
                messages[-1]["content"],
                "stop",
            )
            assert reply.usage.total_tokens == len(tokenizer.apply_chat_template(messages, return_dict=False))


def test_examples_blend_with_text_and_are_padded_unless_isolated(recipe, tmp_path):
    data = f"data=[{tmp_path / 'chat.jsonl'}, long.jsonl]"
    blend = plan_job(read_recipe(recipe, [data, "data.0.weight=1", "isolate_documents=false"]), None).blend()
    samples = blend.next_batch(12)
    rows = blend.rows(samples)
    assert (rows.targets != UNSCORED).all(1).tolist() == [False, True] * 6
    assert rows.documents[::2].max() == 1  # An example, then padding.


def test_the_shrunk_copy_that_verifies_a_large_model_has_room_for_examples(recipe, tmp_path):
    lines = [json.dumps({"prompt": "hi", "reply": "\u2603" * count}) for count in (60, 70, 200)]
    (tmp_path / "chat.jsonl").write_text("\n".join(lines))
    job = affordable(
        plan_job(read_recipe(recipe, ["model=megatron-1.2b", "tokenizer=gpt2", "validation_data=null"]), None)
    )
    blend = job.blend()
    assert 128 < job.context < 600 and (blend.rows(blend.next_batch(2)).targets != UNSCORED).sum() == 3 * (60 + 70) + 2


def test_a_templates_own_end_token_becomes_one_of_the_models(recipe, tmp_path):
    """As in Qwen's base models, whose documents end with another token than their turns."""
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer().serialize()[0])
    backend.add_special_tokens(["<|im_end|>"])
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    Tokenizer(backend, {"chat_template": template}).save(tmp_path / "tokenizer")
    job = plan_job(read_recipe(recipe, ["model=gpt2-124m", f"tokenizer={tmp_path / 'tokenizer'}"]), None)
    assert (job.config.eos_ids, job.tokenizer.chat_template) == ((tiny.tokenizer().eos_id, 301), template)
