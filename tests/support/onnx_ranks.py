"""Runs all of a converted folder's ranks in the test's own thread, which costs no process.

Also the inputs and models that the GPU back ends' tests share. A GPU host may lack onnx, so it is imported late.
"""

from functools import partial

import torch

from mtnlg.config import ModelConfig
from mtnlg.loader import find_model
from mtnlg.model.attention import BidirectionalBatch, CausalBatch
from mtnlg.model.linear import ModelContext
from mtnlg.onnx.driver import Driver, run_stage
from mtnlg.onnx.manifest import read_pieces
from mtnlg.onnx.weights import DTYPES
from mtnlg.parallel.layout import stage_of
from mtnlg.utils.files import staging_folder
from mtnlg_serve.backends.base import BackendOptions, EncoderForwardBatch, RankInfo

NEOX = ModelConfig(
    family="gpt",
    layers=2,
    hidden=40,
    heads=2,
    context=80,
    vocab=301,
    positions="rotary",
    rotary_size=6,
    parallel_residual=True,
)
_SIZES = {"layers": 2, "hidden": 40, "heads": 4, "ffn": 52, "context": 80, "vocab": 301}
_LLAMA = _SIZES | {"family": "llama", "kv_heads": 2, "head_size": 6}
_LONGROPE = {"kind": "longrope", "factor": 2, "original_context": 40, "attention_factor": 1.2}
# Between them they have every part of a dense decoder. Each is named for a family that has most of its parts.
PARTS = {
    name: ModelConfig(**fields)
    for name, fields in {
        "gemma": _LLAMA
        | {"qk_norm": "head", "output_norms": True, "zero_centered_gamma": True, "embedding_multiplier": 6.3}
        | {"window": 5, "full_attention_layers": [1], "window_rope_theta": 50, "attention_multiplier": 0.3},
        "olmo": _LLAMA
        | {"qk_norm": "all", "output_norms": True, "input_norms": False, "nope_layers": [0]}
        | {"residual_multiplier": 0.4, "logits_divisor": 3, "zero_centered_gamma": True}
        | {"rope_scaling": _LONGROPE | {"short_factors": [1, 1.5, 2], "long_factors": [2, 5, 7]}},
        "neox": _SIZES
        | {"family": "gpt", "positions": "rotary", "rotary_size": 6, "parallel_residual": True}
        | {"activation": "relu2", "zero_centered_gamma": True, "embedding_norm": True},
        "opt": _SIZES | {"family": "gpt", "positions": "alibi", "post_norm": True, "embedding_size": 22},
    }.items()
}
_LENGTHS = [37, 1, 9, 18]
# Its ids include the first and last of each rank of two.
ENCODER_BATCH = EncoderForwardBatch(
    [0, 200, 201, 400, *(index * 37 % 401 for index in range(sum(_LENGTHS) - 4))],
    [int(index > length // 3) for length in _LENGTHS for index in range(length)],
    _LENGTHS,
    range(sum(_LENGTHS)),
)


@torch.no_grad()
def states_of(model, batch=ENCODER_BATCH):
    """transformers' final states, from one padded and masked batch."""
    ids, segments, mask = (
        torch.nn.utils.rnn.pad_sequence(torch.tensor(numbers).split(batch.lengths), batch_first=True)
        for numbers in (batch.tokens, batch.segments, [1] * len(batch.tokens))
    )
    given = {"token_type_ids": segments} if hasattr(model.config, "type_vocab_size") else {}
    return model.base_model(ids, attention_mask=mask, **given).last_hidden_state[mask.bool()]


def round_to_int8(layers):
    for weight in (parameter.detach() for parameter in layers.parameters() if parameter.ndim == 2):
        scales = weight.abs().amax(1, keepdim=True) / 127
        weight.copy_((weight / scales).round() * scales)


def save_pieces(model, folder, conversion):
    """For a source of weights that has no folder."""
    from mtnlg_convert.streams import Streams
    from mtnlg_convert.tensorrt import write_pieces

    staging_folder(folder).mkdir()
    write_pieces(folder, Streams(model, conversion.dtype, weights_only=True, fp32_norms=True), conversion, None, model)
    return folder


def load_evaluator(source, options, rank_info, model_ctx, stage):
    from mtnlg_convert.onnx.reference_runner import ReferenceRunner

    program = read_pieces(source.folder).program(rank_info.stage, rank_info.rank)
    return Driver(program, model_ctx, source.weights(), options.step_tokens, partial(ReferenceRunner, source.folder))


class Ranks:
    def __init__(self, folder, load=None, step_tokens=80):
        from mtnlg_convert.onnx.export import FakeGroup
        from mtnlg_serve.backends.onnx.onnxruntime import load_sessions

        source, load = find_model(folder), load or load_sessions
        conversion, self.stages = source.pieces, []
        options = BackendOptions(conversion.dtype, conversion.quantize, 1, (), 1, step_tokens)
        for stage in range(conversion.pp):
            self.stages.append([])
            for rank in range(conversion.tp):
                model_ctx = ModelContext(source.config, FakeGroup(rank, conversion.tp), dtype=DTYPES[conversion.dtype])
                rank_info = RankInfo(rank, conversion.tp, stage=stage, stages=conversion.pp)
                self.stages[-1].append(
                    load(source, options, rank_info, model_ctx, stage_of(source.config, conversion.pp, stage))
                )

    def outputs(self, ids, batch, rows=None):
        """Of each tensor rank of the last stage."""
        outputs = [ids]
        for drivers in self.stages:
            outputs = run_stage(drivers, outputs[0], batch, rows)
        return outputs

    def logits(self, ids, rows=None):
        """Of one sequence, over the whole vocabulary."""
        return torch.cat(self.outputs(ids, CausalBatch(1, len(ids)), rows), 1)

    def states(self, batch=ENCODER_BATCH):
        packed = BidirectionalBatch(batch.lengths, torch.tensor(batch.segments))
        first, *others = self.outputs(torch.tensor(batch.tokens), packed, torch.tensor(batch.output_indices))
        assert all(torch.equal(first, other) for other in others)
        return first


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
