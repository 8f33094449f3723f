"""`--to tensorrt`: a checkpoint with ONNX pieces that point into its shards, and their engines where possible."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.model.support import ONNX, require_support
from mtnlg.onnx.manifest import Conversion, Precision, read_pieces
from mtnlg.onnx.trt_library import RTX, installed_library, load_library
from mtnlg.parallel import regions
from mtnlg.parallel.layout import ParallelLayout
from mtnlg.parallel.sharding import stored_params
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils.files import publish, staging_folder
from mtnlg.utils.gpus import half_precision
from mtnlg.weights.base import CHUNK_ELEMENTS, Weights
from mtnlg.weights.schemes import INT4_GROUP, SCALES, stored_shapes
from mtnlg_convert.engine_workers import build_ranks, building_on
from mtnlg_convert.onnx.export import export_pieces
from mtnlg_convert.onnx.parity import ParityCheck
from mtnlg_convert.streams import Streams
from mtnlg_convert.writers import write_shards


def default_precision(weights: Weights, capabilities: Sequence[int]) -> Precision:
    """16 bits that these GPUs have. With none, the narrowest type that holds every matrix as it is stored."""
    types = {weights.dtype(spec.name) for spec in stored_params(weights.config) if len(spec.shape) == 2}
    if types == {torch.float16}:
        return "fp16"
    return half_precision(*capabilities) if capabilities else "bf16" if types == {torch.bfloat16} else "fp32"


def has_positive_scales(weights: Weights) -> bool:
    """For weights that are stored in int4. TensorRT takes no others, and some tools give a scale its peak's sign."""
    return all(
        weights.read(spec.name, chunk, SCALES).min() >= 2**-24
        for spec in stored_params(weights.config)
        if spec.quantized
        for chunk in regions.row_chunks(regions.whole(stored_shapes(spec.shape, "int4")[SCALES]), CHUNK_ELEMENTS)
    )


def quantized_size(config: ModelConfig, conversion: Conversion) -> int:
    """In bytes, but for the little that is added to fill a group or replicate a KV head."""
    each = 1 / 2 + (4 if conversion.dtype == "fp32" else 2) / INT4_GROUP if conversion.quantize else 0
    return int(each * sum(math.prod(spec.shape) for spec in stored_params(config) if spec.quantized))


def write_pieces(
    destination: Path, streams: Streams, conversion: Conversion, tokenizer: Tokenizer | None, source: Weights
) -> ParityCheck:
    """The folder appears only if its pieces compute what `source` does."""
    require_support(source.config, ONNX)
    staging, progress = staging_folder(destination), streams.progress
    write_shards(destination, streams, ParallelLayout(conversion.tp, conversion.pp))
    size = quantized_size(streams.config, conversion)
    task = progress.add_task("Quantizing", total=size, visible=size > 0)
    converted = Checkpoint(staging)
    pieces = export_pieces(converted, conversion, partial(progress.advance, task))
    progress.add_task("Comparing with the source", total=None)
    comparison = ParityCheck(source, converted, pieces, tokenizer)
    comparison.check_pieces(staging)
    if tokenizer is not None:
        tokenizer.save(staging)
    publish(destination)
    return comparison


def build_engines(folder: Path, gpu: str | None, comparison: ParityCheck) -> str:
    """Build for `gpu`, or else for this machine's GPU if it has one. Returns lines that say what was done and found."""
    name = RTX if gpu else installed_library()
    if name is None or not (gpu or torch.cuda.is_available()):
        lacking = "TensorRT" if name is None else "GPU"
        done = (
            f"Built no engines, as this machine has no {lacking}. mtnlg-serve builds them at its first start on a GPU."
        )
        return "\n".join([*comparison.report, done])
    manifest, device = read_pieces(folder), None if gpu else torch.device(torch.cuda.current_device())
    try:
        library = load_library(name)
        gpu = gpu or library.gpu_label(device)
        others = [x for x in range(torch.cuda.device_count()) if x != device.index] if device else []
        alike = [index for index in others if library.gpu_label(index) == gpu][: len(manifest.programs) - 1]
        with building_on(alike, folder, library, gpu):
            build_ranks(folder, library, gpu, 0, len(alike) + 1)
        engines = build_ranks(folder, library, gpu)
    except MtnlgError as error:
        raise MtnlgError(
            f"{folder} is whole but lacks engines, which mtnlg-serve will try to build. {error}"
        ) from error
    try:
        if device is not None:
            comparison.check_engines(folder, library, device)
    except MtnlgError as error:
        raise MtnlgError(f"{folder} is whole, but its engines failed their comparison. {error}") from error
    count = sum(len(program.pieces) for program in manifest.programs)
    done = f"Built {count} engines in {engines.folder}, with {library.name} {library.version} for {gpu}."
    return "\n".join([*comparison.report, done])
