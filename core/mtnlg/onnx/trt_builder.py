"""Builds one ONNX piece into a serialized TensorRT engine."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from mtnlg.config import DECODER_STEP_TOKENS, ENCODER_STEP_TOKENS, ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.onnx.manifest import Precision
from mtnlg.onnx.trt_library import INSTALL, RTX, Library

SMALL_PROFILE, LARGE_PROFILE = 0, 1


class ProfileSizes(NamedTuple):
    """The tokens in a step. TensorRT tunes its kernels for one size in each profile, and small steps need their own."""

    usual: int  # Of a small step: a few streams decoding, or one text for an encoder.
    small: int
    large: int  # By default, the server's --step-tokens.


DECODER_SIZES, ENCODER_SIZES = ProfileSizes(8, 64, DECODER_STEP_TOKENS), ProfileSizes(128, 512, ENCODER_STEP_TOKENS)


def sizes_for(config: ModelConfig) -> ProfileSizes:
    if config.is_encoder:  # A step must hold a whole text.
        return ENCODER_SIZES._replace(large=max(ENCODER_SIZES.large, config.context))
    return DECODER_SIZES


def rtx_target(library: Library, gpu: str) -> Any:
    """The member of `ComputeCapability` for a label such as sm_80."""
    members = library.api.ComputeCapability.__members__
    targets = {f"sm_{name[2:]}": member for name, member in members.items() if name.startswith("SM")}
    if gpu not in targets:
        raise MtnlgError(
            f"{RTX} builds for {', '.join(targets)}, and not for {gpu}. Plain TensorRT builds for the GPU that it "
            f"runs on. {INSTALL}"
        )
    return targets[gpu]


class Builder:
    """Plain TensorRT builds for the current CUDA device; RTX builds for `gpu`, and needs none."""

    def __init__(self, library: Library, gpu: str, sizes: ProfileSizes, dtype: Precision) -> None:
        self._library, self._sizes, self._dtype = library, sizes, dtype
        self._builder = library.check(library.api.Builder(library.logger), "start")
        self._target = rtx_target(library, gpu) if library.name == RTX else None
        self._timings: Any = None

    def build(self, path: Path) -> Any:
        """The engine's bytes, as a buffer."""
        library = self._library
        api, check = library.api, library.check
        library.messages.clear()
        strongly_typed = 1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = check(self._builder.create_network(strongly_typed), "make a network")
        parser = api.OnnxParser(network, library.logger)  # It owns the weights until the build is over.
        check(parser.parse_from_file(str(path)), f"parse {path}")
        plan = check(self._builder.build_serialized_network(network, self._config(network)), f"build {path}")
        # Such an engine builds and runs, but ignores part of what it is given.
        if unused := next((message for message in library.messages if "unused input" in message.lower()), None):
            raise MtnlgError(f"{library.name} {library.version} dropped an input of {path}: {unused}")
        return plan

    def _config(self, network: Any) -> Any:
        api, check = self._library.api, self._library.check
        config = check(self._builder.create_builder_config(), "make a configuration")
        # In 16 bits, the only fp32 matmul is the head's. TF32 holds its operands exactly, and runs on tensor cores.
        if self._dtype == "fp32":
            config.clear_flag(api.BuilderFlag.TF32)
        if self._target is None:
            # Layers are alike, so all but the first find their kernels already timed.
            self._timings = self._timings or check(config.create_timing_cache(b""), "make a timing cache")
            check(config.set_timing_cache(self._timings, False), "use its timing cache")
        else:
            config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Otherwise CUDA graphs cannot capture it.
            config.num_compute_capabilities = 1
            check(config.set_compute_capability(self._target, 0), "choose the GPU")
        usual, small, large = self._sizes
        for index, counts in {SMALL_PROFILE: (1, usual, small), LARGE_PROFILE: (1, large, large)}.items():
            profile = self._builder.create_optimization_profile()
            for tensor in map(network.get_input, range(network.num_inputs)):
                profile.set_shape(tensor.name, *((count, *tuple(tensor.shape)[1:]) for count in counts))
            check(config.add_optimization_profile(profile) == index, "add a range of shapes")
        return config
