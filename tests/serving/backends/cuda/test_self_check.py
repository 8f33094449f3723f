import json
import math
import re
import subprocess
import sys
from contextlib import closing

import pytest
import torch
import xxhash

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.model.attention import CausalBatch
from mtnlg.onnx.manifest import PIECES
from mtnlg.parallel.groups import SingleRankGroup
from mtnlg.parallel.layout import stage_of
from mtnlg.parity import reference_model
from mtnlg.weights import base as weights_module
from mtnlg_convert.conversion import convert
from mtnlg_serve import LLM
from mtnlg_serve.backends.base import BackendOptions, RankInfo
from mtnlg_serve.backends.parity import check_backend
from mtnlg_serve.backends.reference.backend import TorchBackend
from mtnlg_serve.backends.registry import BackendChoice
from mtnlg_serve.executor.deployment import plan_deployment
from mtnlg_serve.executor.engine_client import MultiprocClient
from mtnlg_serve.executor.self_check import run_self_check
from mtnlg_serve.settings import read_settings
from support.tiny import save_hf_model

pytestmark = pytest.mark.slow


def serve(*arguments):
    command = [sys.executable, "-m", "mtnlg_serve", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=500)


def test_the_reference_is_transformers_and_never_holds_a_whole_matrix(mistral, monkeypatch):
    monkeypatch.setattr(reference_model, "CHUNK_ELEMENTS", 500)
    source, ids, sizes, read = find_model(mistral[0]), torch.arange(30) * 7, [], weights_module.Weights.read

    def counted_read(*args):
        sizes.append((box := read(*args)).numel())
        return box

    monkeypatch.setattr(weights_module.Weights, "read", counted_read)
    reference = reference_model.ReferenceModel(source.weights(), SingleRankGroup(), None, torch.device("cpu"))
    found = reference.run(stage_of(source.config), ids, CausalBatch(1, 30), torch.arange(30))
    torch.testing.assert_close(found, mistral[1](ids[None]).logits[0], rtol=0, atol=1e-4)
    assert max(sizes) <= 500


def test_the_command_prints_errors_and_speed_for_two_stages(gpt):
    done = serve(gpt[0], "--self-check", "--pp", 2, "--step-tokens", 24)
    assert done.returncode == 0, done.stderr
    errors = [float(error) for error in re.findall(r"error (\S+),", done.stdout)]
    assert len(errors) == 2
    assert all(0 < error < 1e-4 for error in errors)
    assert len(re.findall(r"streams? +[\d,.]+ tokens/s", done.stdout)) == 2


def test_the_command_checks_an_encoders_pieces_on_two_ranks(bert, tmp_path, capsys):
    convert(bert[0], tmp_path / "pieces", to="tensorrt", tp=2)
    run_self_check(plan_deployment(tmp_path / "pieces", read_settings(backend="onnxruntime"), self_check=True))
    said = capsys.readouterr().out
    errors = re.findall(r"(?:Layers|Embeddings) +error (\S+),", said)
    assert len(errors) == 2 and all(0 < float(error) < 1e-4 for error in errors)
    assert len(re.findall(r"texts? +[\d,.]+ tokens/s", said)) == 2


def test_cuda_with_int4_on_two_ranks_agrees_with_the_reference_rounded_alike(device, tmp_path):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 60}
    save_hf_model(tmp_path, "llama", num_hidden_layers=1, max_position_embeddings=4, **sizes)
    settings = read_settings(backend="cuda", tp=2, dtype="fp32", quantize="int4", cache_tokens=16)
    with closing(MultiprocClient(plan_deployment(tmp_path, settings, self_check=True))) as runner:
        assert 0 < runner.ready.check["error"] < 1e-4


class Faulty(TorchBackend):
    fault = None

    def hidden_states(self, batch, hidden=None):
        if self.fault == "block table":
            batch = batch._replace(seqs=[seq._replace(block_table=range(3)) for seq in batch.seqs])
        if self.fault == "decoding" and len(batch.tokens) == 2:
            batch = batch._replace(seqs=[seq._replace(start=seq.start - 1) for seq in batch.seqs])
        return super().hidden_states(batch, hidden) * (math.nan if self.fault == "NaN" else 1)

    def forward(self, batch, hidden=None):
        logits = super().forward(batch, hidden)
        if self.fault == "sampling":
            best = logits.best
            logits.best = lambda queries: best([query._replace(key=query.key + 1) for query in queries])
        return logits


@pytest.mark.parametrize(
    ("fault", "stage", "message"),
    [
        ("block table", 0, r"in stage 0 \(layers 0 to 0\): it gives an error of"),
        ("decoding", 1, r"in stage 1 \(layers 1 to 1\): it gives an error of"),
        ("NaN", 1, "NaN or infinity"),
        ("sampling", 1, "samples wrongly"),
    ],
)
def test_each_kind_of_fault_fails_the_check(gpt, fault, stage, message):
    source, rank_info = find_model(gpt[0]), RankInfo(stage=stage, stages=2)
    options = BackendOptions("fp32", None, torch.get_num_threads(), (), num_blocks=8, step_tokens=99)
    backend = Faulty(source, options, rank_info, device=torch.device("cpu"))
    backend.fault = fault
    with pytest.raises(MtnlgError, match=message):
        check_backend(BackendChoice("torch", False, "fp32", None), backend, source, options, rank_info, asked=True)


def test_a_piece_that_loads_but_computes_wrongly_is_refused_unasked(gpt, tmp_path):
    import onnx  # A GPU host may lack it.

    folder = tmp_path / "pieces"
    convert(gpt[0], folder, to="tensorrt", dtype="fp32")
    with LLM(folder, backend="onnxruntime", threads=torch.get_num_threads()) as llm:
        assert llm.generate([[1, 2]], max_tokens=1)[0].token_ids

    manifest = json.loads((folder / PIECES).read_text())
    piece = [batch for batch in manifest["programs"][0]["steps"] if batch["kind"] == "piece"][1]
    graph = onnx.load(folder / piece["file"], load_external_data=False)
    next(node for node in graph.graph.node if node.op_type == "Add").op_type = "Sub"
    (folder / piece["file"]).write_bytes(graph.SerializeToString())
    piece["checksum"] = xxhash.xxh3_64_hexdigest(graph.SerializeToString())  # As if it had been written that way.
    (folder / PIECES).write_text(json.dumps(manifest))
    with pytest.raises(MtnlgError, match=r"onnxruntime back end fails its self-check: .* convert the model again"):
        LLM(folder, backend="onnxruntime", threads=torch.get_num_threads())


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.parametrize(
    "flags", ["--dtype bf16", "--dtype fp16", "--quantize int8", "--quantize int4", "--tp 2", "--pp 2", "--tp 2 --pp 2"]
)
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"])
def test_a_pretrained_model_passes_on_gpus(model, backend, flags, tmp_path):
    if torch.cuda.device_count() < (ranks := 2 ** flags.count("p 2")):
        pytest.skip(f"needs {ranks} GPUs")
    if backend == "tensorrt":
        options = {name: int(value) if value == "2" else value for name, value in re.findall(r"--(\w+) (\w+)", flags)}
        convert(model, tmp_path / "pieces", to="tensorrt", **options)
        model = tmp_path / "pieces"
    done = serve(model, "--self-check", "--backend", backend, *flags.split())
    assert done.returncode == 0, done.stdout + done.stderr
