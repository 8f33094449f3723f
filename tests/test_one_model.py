"""What is added to the model definition is computed or refused by name, by every back end and by the trainer."""

import re

import pytest
import torch
from torch.nn import functional

from mtnlg.config import ModelConfig, RopeScaling
from mtnlg.errors import MtnlgError
from mtnlg.model import support
from mtnlg.model.attention import CausalBatch
from mtnlg.model.linear import ModelContext
from mtnlg.model.transformer import Model
from mtnlg.onnx.manifest import Conversion
from mtnlg.parallel.layout import stage_of
from mtnlg.parallel.sharding import ParamSpec, sharding_table
from mtnlg.utils.files import staging_folder
from mtnlg_convert.streams import Streams
from mtnlg_convert.tensorrt import write_pieces
from mtnlg_serve.backends.base import BackendOptions, RankInfo
from mtnlg_serve.backends.cpu.backend import CpuBackend
from mtnlg_serve.backends.cuda.backend import CudaBackend
from mtnlg_serve.backends.reference.backend import TorchBackend
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.layers.microbatch import DecoderMicroBatch
from mtnlg_train.layers.model_chunk import ModelChunk
from support import added_operations
from support.cpu_models import RandomModel, random_tokens, whole_logits
from support.onnx_ranks import Ranks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter.
CONFIG = ModelConfig(family="llama", layers=1, hidden=40, heads=4, kv_heads=2, ffn=56, context=32, vocab=131)
TOKENS = random_tokens(9)
IDS, TARGETS = torch.tensor([TOKENS]), torch.tensor([random_tokens(9, seed=1)])


def served_by(backend):
    def logits(model, _):
        options = BackendOptions("fp32", None, torch.get_num_threads(), (), 1, len(TOKENS))
        return whole_logits(backend(model, options, RankInfo()), TOKENS).cpu()

    return logits


def exported(model, folder):
    """The pieces that the tensorrt and onnxruntime back ends both run."""
    staging_folder(folder).mkdir()
    streams = Streams(model, "fp32", weights_only=True, fp32_norms=True)
    write_pieces(folder, streams, Conversion(2, 1, "fp32", None), None, model)
    return Ranks(folder).logits(IDS[0])


def gradients(model, loss):
    loss.backward()
    return torch.cat([loss.detach()[None], *(parameter.grad.flatten() for parameter in model.parameters())])


def trained(model, _):
    chunk = ModelChunk(
        ModelContext(model.config), stage_of(model.config), Recipe.model_construct(recompute="selective")
    )
    chunk.model.load(model)
    return gradients(chunk.model, chunk(None, DecoderMicroBatch(IDS, TARGETS, IDS * 0, IDS[:, 0])))


def plain_torch(who, model):
    if who != support.TRAINER:
        return model.torch_logits(TOKENS)
    plain = Model(ModelContext(model.config)).load(model)
    logits = plain(IDS[0], CausalBatch(1, len(TOKENS)))
    return gradients(plain, functional.cross_entropy(logits, TARGETS[0], reduction="sum"))


IMPLEMENTATIONS = {
    support.TORCH: served_by(TorchBackend),
    support.CPU: served_by(CpuBackend),
    support.CUDA: served_by(CudaBackend),
    support.ONNX: exported,
    support.TRAINER: trained,
}
# Each addition, how a refusal names it, and who refuses it. The others must compute it.
ADDITIONS = {
    "clip_queries": ("clamp in blocks.0.attention", {support.CPU, support.ONNX}),
    "norm_queries": ("Norm in blocks.0.attention.added_norm", {support.CPU}),
    "cap_logits": ("tanh in head", {support.CPU, support.ONNX, support.TRAINER}),
    "activate_in_head": ("Activation in head.activation", {support.CPU}),
    "scale_in_core_attention": ("mul in blocks.0.attention.core", {support.CPU, support.ONNX}),
    "scale_in_lm_head": ("mul in head.output", {support.CPU, support.ONNX, support.TRAINER}),
    "shift_every_norm": ("Norm in blocks.0.attention_norm", {support.CPU, support.ONNX}),
    "scale_norms_in_place": ("mul_ in blocks.0.attention_norm", {support.CPU, support.ONNX}),
    "scale_embedding": ("mul in the model", {support.CPU, support.ONNX}),
    "subclass_head_norm": ("ShiftedNorm in head.norm", {support.CPU, support.ONNX}),
}


@pytest.fixture(params=support.SUPPORTED)
def who(request):
    yield request.param
    sharding_table.cache_clear()


@pytest.mark.parametrize("addition", ADDITIONS)
def test_an_added_operation_is_computed_or_refused_by_name(who, addition, monkeypatch, tmp_path):
    before = RandomModel(CONFIG).torch_logits(TOKENS)
    getattr(added_operations, addition)(monkeypatch.setattr)
    model, (name, refusers) = RandomModel(CONFIG), ADDITIONS[addition]
    assert (model.torch_logits(TOKENS) - before).abs().max() > 0.01, "dropping the operation would go unnoticed"
    if who in refusers:
        with pytest.raises(MtnlgError, match=re.escape(f"{who} does not support the operation {name}.")):
            IMPLEMENTATIONS[who](model, tmp_path / "out")
    else:
        found = IMPLEMENTATIONS[who](model, tmp_path / "out")
        torch.testing.assert_close(found, plain_torch(who, model), atol=1e-4, rtol=1e-4)


class CappedConfig(ModelConfig):
    attention_softcap: float | None = None


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"attention_softcap": 50.0}, "attention_softcap: 50.0"),
        ({"positions": "sinusoidal"}, "positions: sinusoidal"),
        ({"rope_scaling": RopeScaling.model_construct(kind="mrope", factor=2.0)}, "rope_scaling.kind: mrope"),
    ],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_new_config_field_or_value_is_refused_by_name(who, change, name, tmp_path):
    model = RandomModel(CappedConfig(**CONFIG.model_dump()).model_copy(update=change))
    with pytest.raises(MtnlgError, match=re.escape(f"{who} does not support the model's {name}.")):
        IMPLEMENTATIONS[who](model, tmp_path / "out")


def test_a_new_field_at_its_default_passes_and_a_refusal_names_who_has_it(monkeypatch):
    support.require_support(CappedConfig(**CONFIG.model_dump()), support.CPU)
    monkeypatch.setitem(
        support.SUPPORTED, support.TORCH, support.SUPPORTED[support.TORCH] | {"attention_softcap": None}
    )
    capped = CappedConfig(**CONFIG.model_dump(), attention_softcap=50.0)
    support.require_support(capped, support.TORCH)
    with pytest.raises(MtnlgError, match="Use the torch back end"):
        support.require_support(capped, support.CPU)


def test_a_replicated_parameter_must_say_how_its_gradient_is_reduced():
    with pytest.raises(ValueError, match="grad_all_reduce"):
        ParamSpec("blocks.0.router.weight", (8, 40))
