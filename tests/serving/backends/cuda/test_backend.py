import copy
import dataclasses
import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mtnlg.config import ModelConfig
from mtnlg.loader import find_model
from mtnlg.model.transformer import TransformerLayer
from mtnlg_serve import LLM
from mtnlg_serve.backends.base import (
    BackendOptions,
    DeviceBackend,
    ForwardBatch,
    PendingTokens,
    RankInfo,
    SampleOptions,
    ScheduledSeq,
)
from mtnlg_serve.backends.cuda import tiling
from mtnlg_serve.backends.cuda.backend import CudaBackend
from support.cpu_models import RandomModel, whole_logits
from support.onnx_ranks import NEOX, round_to_int8

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on NaNs in padding.
OPTIONS = BackendOptions("fp32", None, torch.get_num_threads(), (), num_blocks=8, step_tokens=48)
TEXT = [(7 * index + 3) % 301 for index in range(40)]


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(tiling, "BUCKETS", (1, 4))


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


@pytest.mark.slow
def test_two_stages_give_the_logits_of_transformers_eagerly_and_in_buckets(device, mistral, nan_in_new_memory):
    folder, model = mistral
    first, last = (CudaBackend(find_model(folder), OPTIONS, RankInfo(stage=stage, stages=2)) for stage in (0, 1))
    assert isinstance(last, DeviceBackend)

    def run(tokens, seqs, rows):
        batch = ForwardBatch(tokens, seqs, rows)
        return last.forward(batch, first.hidden_states(batch)).values.cpu()

    def check(found, *expected):
        torch.testing.assert_close(found, torch.cat(expected), rtol=0, atol=2e-4)

    other = [*TEXT[:20], 5, 6]
    whole, forked = logits_of(model, TEXT), logits_of(model, other)
    assert run(TEXT[:5], [ScheduledSeq(0, 5, [6])], []).shape == (0, 301)
    check(run(TEXT[5:35], [ScheduledSeq(5, 30, [6, 2, 0])], [0, 29]), whole[[5, 34]])
    for stage in (first, last):
        stage.copy_block(2, 7)
    seqs = [ScheduledSeq(20, 2, [6, 7]), ScheduledSeq(35, 1, [6, 2, 0])]  # Three tokens, in the bucket of four.
    check(run([5, 6, TEXT[35]], seqs, [1, 2]), forked[21:], whole[35:36])
    check(run(TEXT[36:38], [ScheduledSeq(36, 2, [6, 2, 0])], [1]), whole[37:38])  # Nothing is left of the step before.
    check(run(TEXT[38:39], [ScheduledSeq(38, 1, [6, 2, 0])], [0]), whole[38:39])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func)
        return func(*args, **(kwargs or {}))


def test_steps_chain_on_the_device_without_waiting_for_it(device, gpt):
    folder, model = gpt
    backend, greedy = CudaBackend(find_model(folder), OPTIONS, RankInfo()), ([0], [0], [SampleOptions(0.0)])
    sampled = [backend.forward(ForwardBatch(TEXT[:6], [ScheduledSeq(0, 6, [3])], [5])).start_sampling(*greedy)]
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with Operations() as operations:
            for position in (6, 7):
                pending = PendingTokens(
                    [1, 0], torch.cat([sampled[-1][:, 2].long(), sampled[-1].new_full((1,), -1).long()])
                )
                batch = ForwardBatch([0, 0], [ScheduledSeq(0, 1, [1]), ScheduledSeq(position, 1, [3])], [1], pending)
                sampled.append(backend.forward(batch).start_sampling(*greedy))
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # Indexing has the second tag for the sake of masks.
    assert {func for func in operations.seen if waiting & set(func.tags)} <= {torch.ops.aten.index.Tensor}
    tokens = [int(best[0, 2]) for best in sampled]
    assert tokens == logits_of(model, TEXT[:6] + tokens[:-1])[5:].argmax(1).tolist()


def test_steps_of_one_bucket_launch_the_same_kernels_on_the_same_addresses(device, mistral, launches):
    backend = CudaBackend(find_model(mistral[0]), OPTIONS, RankInfo())
    first, second = (
        launches(backend.forward, ForwardBatch([1] * sum(seq.length for seq in seqs), seqs, range(len(seqs))))
        for seqs in ([ScheduledSeq(0, 4, [1])], [ScheduledSeq(90, 1, range(6)), ScheduledSeq(3, 2, [7])])
    )
    assert first == second
    assert {name for name, *_ in first} == {"_norm", "_rope", "_write", "_attend", "_merge", "_activate"}


def test_int8_is_transformers_with_rounded_weights_and_keeps_no_float_matrix(device, mistral):
    folder, model = mistral[0], copy.deepcopy(mistral[1])
    round_to_int8(model.model.layers)
    backend = CudaBackend(find_model(folder), dataclasses.replace(OPTIONS, quantize="int8"), RankInfo())
    found = backend.forward(ForwardBatch(TEXT[:9], [ScheduledSeq(0, 9, [0])], range(9))).values.cpu()
    torch.testing.assert_close(found, logits_of(model, TEXT[:9]), rtol=0, atol=2e-4)
    assert all(parameter.ndim == 1 for parameter in backend._model.blocks.parameters())


_SIZES = {"family": "llama", "layers": 2, "hidden": 24, "heads": 3, "kv_heads": 1, "head_size": 6, "ffn": 20}
_LONGROPE = {"kind": "longrope", "factor": 4, "original_context": 6, "attention_factor": 1.3}
PARTS = {
    "alibi": {"positions": "alibi", "activation": "relu2", "gated": False, "norm": "layernorm", "output_bias": True},
    "gemma": {"qk_norm": "head", "zero_centered_gamma": True, "output_norms": True, "activation": "gelu_tanh"}
    | {"window": 3, "full_attention_layers": (1,), "window_rope_theta": 7.0, "residual_multiplier": 0.6},
    "olmo": {"qk_norm": "all", "input_norms": False, "output_norms": True, "nope_layers": (0,)},
    "longrope": {"rope_scaling": _LONGROPE | {"short_factors": (1, 2, 3), "long_factors": (4, 9, 20)}},
    "experts": {"experts": 5, "experts_per_token": 3, "expert_ffn": 14, "dense_layers": (0,)},
}


def model_with(parts):
    return RandomModel(NEOX if parts == "neox" else ModelConfig(**_SIZES, **PARTS[parts], context=24, vocab=301))


@pytest.mark.parametrize("parts", ["neox", *PARTS])
def test_each_part_is_the_model_definition_eagerly_and_in_a_bucket(device, nan_in_new_memory, parts):
    model = model_with(parts)
    backend, long, short = CudaBackend(model, OPTIONS, RankInfo()), TEXT[:7], TEXT[7:11]
    steps = [
        ForwardBatch(long[:5] + short[:3], [ScheduledSeq(0, 5, [0], 7), ScheduledSeq(0, 3, [1])], [4]),
        ForwardBatch(long[5:] + short[3:], [ScheduledSeq(5, 2, [0]), ScheduledSeq(3, 1, [1])], [1, 2]),
    ]
    found = torch.cat([backend.forward(batch).values.cpu().clone() for batch in steps])
    expected = torch.cat([model.torch_logits(long)[[4, 6]], model.torch_logits(short)[3:]])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_a_change_in_place_between_a_residual_add_and_its_norm_is_not_lost(device, monkeypatch):
    add = TransformerLayer._add
    monkeypatch.setattr(TransformerLayer, "_add", lambda *given: add(*given).clamp_(-1, 1))
    model = model_with("longrope")
    found = whole_logits(CudaBackend(model, OPTIONS, RankInfo()), TEXT[:2]).cpu()
    torch.testing.assert_close(found, model.torch_logits(TEXT[:2]), rtol=0, atol=1e-4)


def test_a_model_outlives_another_and_its_callers_inference_mode(device):
    model = model_with("longrope")
    other = CudaBackend(model, OPTIONS, RankInfo()) if device.type == "cuda" else None
    with torch.inference_mode():
        backend = CudaBackend(model, OPTIONS, RankInfo())
        first = whole_logits(backend, TEXT[:2]).cpu().clone()
    del other
    gc.collect()
    torch.cuda.empty_cache()  # A graph that still used the other's memory would now fault.
    assert whole_logits(backend, TEXT[:2]).cpu().equal(first)


@pytest.mark.slow
def test_the_engine_overlaps_its_steps_and_samples_as_the_torch_back_end_does(device, gpt):
    prompts, replies = [TEXT[:7], TEXT[9:11]], []
    for options in ({"backend": "torch", "overlap": False}, {"backend": "cuda", "overlap": True}):
        with LLM(gpt[0], dtype="fp32", threads=torch.get_num_threads(), cache_tokens=128, **options) as llm:
            plain = llm.generate(prompts, max_tokens=3, seed=1, ignore_eos=True)
            shaped = llm.generate(prompts[:1], max_tokens=2, seed=1, top_p=0.5, repetition_penalty=1.5, logprobs=True)
        replies.append(([reply.token_ids for reply in plain + shaped], shaped[0].logprobs))
    assert replies[1][0] == replies[0][0]
    assert replies[1][1] == pytest.approx(replies[0][1], abs=1e-4)


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_give_the_greedy_tokens_of_transformers(name, tp):
    from transformers import AutoModelForCausalLM

    if torch.cuda.device_count() < tp:
        pytest.skip(f"needs {tp} GPUs")
    with LLM(name, backend="cuda", dtype="fp32", tp=tp) as llm:
        replies = llm.generate(["The capital of France is", "One, two, " * 120], max_tokens=24, temperature=0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    for reply in replies:
        logits = logits_of(model, reply.prompt_token_ids + reply.token_ids)
        assert reply.token_ids == logits[len(reply.prompt_token_ids) - 1 : -1].argmax(1).tolist()
