import multiprocessing
import shutil

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mtnlg.errors import MtnlgError
from mtnlg_serve import LLM
from mtnlg_serve.backends.cpu import library
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.spec_decode.cost_model import CostModel
from support import tiny

TOKENS = tiny.tokenizer().encode(tiny.TEXT[:400])
PROMPTS = [TOKENS[:1], TOKENS[:37], TOKENS[:33], TOKENS[50:66]]

needs_kernels = pytest.mark.skipif(not library.choose_variant(None), reason="the CPU kernels were not built")
BACKENDS = ["torch", pytest.param("cpu", marks=needs_kernels)]


@pytest.fixture(scope="module")
def llm(gpt2):
    with LLM(gpt2.folder, threads=1) as loaded:
        yield loaded


def assert_matches(saved, llm):
    replies = llm.generate(
        PROMPTS, max_tokens=20, temperature=0, ignore_eos=True, logprobs=True, prompt_logprobs=True, top_logprobs=3
    )
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert reply.token_ids == saved.greedy(prompt, 20)
        assert reply.prompt_logprobs[0] is None
        expected = saved.scores(prompt + reply.token_ids)
        assert reply.prompt_logprobs[1:] + reply.logprobs == pytest.approx(expected, abs=1e-4)
        top = saved.logprobs(prompt)[-1].topk(3)
        assert list(reply.top_logprobs[0]) == top.indices.tolist()
        assert list(reply.top_logprobs[0].values()) == pytest.approx(top.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_replies_match_transformers_when_chunked_and_preempted(request, kind, backend):
    saved = request.getfixturevalue(kind)
    with LLM(saved.folder, backend=backend, threads=1, step_tokens=13, cache_tokens=112) as llm:
        assert_matches(saved, llm)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_uneven_ranks_with_a_draft_model_match_one_process_and_end_on_close(llama, mistral, backend):
    options = {"max_tokens": 30, "seed": 5, "n": 2, "top_p": 0.9, "presence_penalty": 1.0, "stop": "e"}
    with LLM(llama.folder, backend=backend, threads=1) as llm:
        expected = llm.generate(PROMPTS, **options)
    before = set(psutil.Process().children())
    with LLM(llama.folder, backend=backend, tp=3, draft_model=mistral.folder) as llm:
        workers = set(psutil.Process().children()) - before
        assert_matches(llama, llm)
        assert llm.generate(PROMPTS, **options) == expected
    assert len(workers) == 3
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_torch_back_end_runs_in_16_bits(llama, dtype):
    with LLM(llama.folder, backend="torch", dtype=dtype, threads=1) as llm:
        (reply,) = llm.generate(TOKENS[:40], max_tokens=0, prompt_logprobs=True)
    assert 0 < np.abs(np.subtract(reply.prompt_logprobs[1:], llama.scores(TOKENS[:40]))).mean() < 0.1


@needs_kernels
@pytest.mark.parametrize(
    "precision", [{"dtype": "fp32"}, {"dtype": "bf16"}, {"quantize": "int8"}, {"quantize": "int4"}]
)
@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
def test_cpu_logprobs_are_bit_equal_however_a_request_is_run(request, monkeypatch, kind, precision):
    folder = request.getfixturevalue(kind).folder
    monkeypatch.setattr(CostModel, "token_cost", lambda *_: -1.0)  # Always speculate, whatever the timings say.
    alone = LLM(folder, threads=1, prefix_cache=False, speculate=False, **precision)
    others = [
        LLM(folder, threads=1, speculate=False, **precision),
        LLM(folder, threads=1, step_tokens=7, cache_tokens=96, speculate=False, **precision),
        LLM(folder, threads=1, step_tokens=29, **precision),
        LLM(folder, threads=1, draft_model=folder, **precision),
    ]
    prompts = st.builds(
        lambda shared, own: TOKENS[:shared] + own,
        st.sampled_from([0, 16, 35]),
        st.lists(st.integers(0, 300), min_size=1, max_size=20),
    )

    @settings(max_examples=12)
    @given(st.lists(prompts, min_size=1, max_size=9), st.sampled_from([0.0, 0.8]), st.booleans(), st.integers(1, 2))
    def check(batch, temperature, scored, n):
        options = {"temperature": temperature, "prompt_logprobs": scored, "n": n}
        options |= {"max_tokens": 24, "seed": 7, "top_p": 0.95, "logprobs": True, "top_logprobs": 2}
        expected = [reply for prompt in batch for reply in alone.generate([prompt], **options)]
        for other in others:
            assert other.generate(batch, **options) == expected

    check()


def test_seeds_and_choices_have_streams_of_their_own(llm):
    def texts(prompts, **options):
        return [reply.text for reply in llm.generate(prompts, ignore_eos=True, **options)]

    four = texts("The", seed=7, n=4)
    assert len({*four, *texts("The", seed=8), *texts("The"), *texts("The")}) == 7
    assert texts([*PROMPTS, "The", *PROMPTS], seed=7)[len(PROMPTS)] == four[0]


def test_stop_tokens_end_a_reply_and_stay_out_of_its_text(llm):
    eos, letter = tiny.tokenizer().eos_id, tiny.tokenizer().encode("Q")[0]
    (ended,) = llm.generate("The", logit_bias={eos: 100})
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("", [eos], "stop")
    (forced,) = llm.generate("The", logit_bias={eos: 100}, ignore_eos=True, max_tokens=None)
    assert (len(forced.prompt_token_ids + forced.token_ids), forced.finish_reason) == (llm.context, "length")
    (stopped,) = llm.generate("The", logit_bias={letter: 100}, stop_token_ids=[letter])
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("", [letter], "stop")


def test_prompts_may_be_empty_texts_or_arrays(llm):
    assert llm.generate("", max_tokens=1)[0].prompt_token_ids == [tiny.tokenizer().eos_id]
    assert [reply.prompt_token_ids for reply in llm.generate(np.array([[1, 2], [3, 4]]))] == [[1, 2], [3, 4]]
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("context", "choice", "kept", "scored"),
    [
        ("It is", " the end", "It is", " the end"),
        ("It is ", "the", "It is", " the"),
        ("It is th", "e", "It is th", "e"),
    ],
)
def test_score_covers_all_of_a_choice_and_nothing_else(gpt2, llm, context, choice, kept, scored):
    known, ending = tiny.tokenizer().encode(kept), tiny.tokenizer().encode(scored)
    score = llm.score(context, ["other", choice])[1]
    assert score.token_ids == ending
    assert score.logprob == pytest.approx(sum(gpt2.scores(known + ending)[len(known) - 1 :]), abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate([[301]]), "prompt: there is no token 301"),
        (lambda llm: llm.generate([[1.5]]), "prompt: expected a text"),
        (lambda llm: llm.generate(None), "prompts: expected"),
        (lambda llm: llm.generate("a", max_tokens=80), "Ask for 79 or fewer"),
        (lambda llm: llm.generate("a", temperature=-1), "temperature"),
        (lambda llm: llm.generate("a", top_logprobs=2), "needs logprobs"),
        (lambda llm: llm.score("a", ["b", ""]), "number 1 is empty"),
        (lambda llm: llm.score("a", "b"), "give a list"),
        (lambda llm: llm.score([1] * 80, [[2]]), "it has 81 tokens"),
    ],
)
def test_a_bad_call_names_its_error(llm, call, message):
    with pytest.raises(MtnlgError, match=message):
        call(llm)


def test_an_interrupted_call_leaves_no_trace(gpt2, llm, monkeypatch):
    def interrupted(engine):
        engine.scheduler.schedule()  # Caches KV blocks that will never be computed.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "step", interrupted)
        llm.generate(TOKENS[100:150])
    assert llm.generate(TOKENS[100:150], temperature=0, ignore_eos=True)[0].token_ids == gpt2.greedy(
        TOKENS[100:150], 16
    )


def test_a_closed_llm_says_so(gpt2):
    llm = LLM(gpt2.folder, threads=1)
    llm.close()
    llm.close()
    with pytest.raises(MtnlgError, match="closed"):
        llm.generate("a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "torch", "quantize": "int8"}, "does not take --quantize"),
        ({"backend": "torch", "kernels": "avx2"}, "does not take --kernels"),
        pytest.param({"backend": "cpu", "dtype": "fp16"}, "no fp16", marks=needs_kernels),
        ({"backend": "tpu"}, "backend: Input should be"),
        ({"tp": 5}, "use --tp 4 or less"),
        ({"cache_tokens": 10**13}, "smaller --cache-tokens"),
        ({"draft_model": "x", "speculate": False}, "Drop one"),
    ],
)
def test_settings_that_cannot_work_are_refused(gpt2, options, message):
    with pytest.raises(MtnlgError, match=message):
        LLM(gpt2.folder, **options)


def test_missing_kernels_are_never_passed_over_in_silence(gpt2, monkeypatch):
    monkeypatch.setattr(library, "choose_variant", lambda requested: None)
    with pytest.warns(RuntimeWarning, match="slower torch back end"):
        assert "torch" in repr(LLM(gpt2.folder, threads=1))
    with pytest.raises(MtnlgError, match="--quantize needs them"):
        LLM(gpt2.folder, quantize="int8")


def test_the_default_type_follows_the_stored_weights(llm, tmp_path):
    tiny.save_hf_model(tmp_path).half().save_pretrained(tmp_path)
    assert "fp32" in repr(llm)
    assert "bf16" in repr(LLM(tmp_path, threads=1))


def test_a_model_without_a_tokenizer_takes_only_ids(gpt2, tmp_path):
    shutil.copytree(gpt2.folder, tmp_path, ignore=shutil.ignore_patterns("tokenizer*"), dirs_exist_ok=True)
    llm = LLM(tmp_path, threads=1)
    assert llm.generate([5, 6], temperature=0, max_tokens=3)[0].token_ids == gpt2.greedy([5, 6], 3)
    with pytest.raises(MtnlgError, match="Send token ids"):
        llm.generate("text")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.5}, {"max_tokens": 0, "prompt_logprobs": True}])
def test_damaged_weights_give_an_error_and_not_text(gpt2, tmp_path, backend, options):
    shutil.copytree(gpt2.folder, tmp_path, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(gpt2.folder / "model.safetensors")
    tensors["transformer.ln_f.bias"][0] = torch.nan
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(MtnlgError, match="not finite"):
        LLM(tmp_path, backend=backend, threads=1).generate("Hello", **options)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.slow
def test_a_forked_child_is_refused_and_leaves_its_parent_working(gpt2, tp):
    def child():
        with pytest.raises(MtnlgError, match="fork"):
            llm.generate(PROMPTS)
        llm.close()

    with LLM(gpt2.folder, tp=tp, threads=2) as llm:
        before = llm.generate(PROMPTS, temperature=0)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(30)
        process.kill()
        assert process.exitcode == 0
        assert llm.generate(PROMPTS, temperature=0) == before
