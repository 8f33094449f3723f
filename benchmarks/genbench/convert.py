"""Convert a model to a peer's format, once. Runs in the peers' environment.

python -m genbench.convert MODEL FORMAT...
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from genbench.paths import LLAMA_CPP_CONVERTER, PEERS_VENV, model_cache, model_folder
from genbench.settings import NO_TELEMETRY


def converted(model: str, format_name: str, package: str = "genbench") -> Path:
    target = model_cache(model) / format_name
    if not target.exists():
        # A process of its own, so that the converter's memory and thread pools do not stay in the engine.
        subprocess.run([sys.executable, "-m", f"{package}.convert", model, format_name], check=True)
    return target


def _to_gguf(weight_type: str, model: str, out: Path) -> None:
    source = model_folder(model)
    if json.loads((source / "config.json").read_text())["model_type"] == "gpt2":
        from transformers import AutoModelForCausalLM, AutoTokenizer

        # The published GPT-2 files store attention masks, which the converter rejects.
        resaved = out.with_name("resaved")
        AutoModelForCausalLM.from_pretrained(source).save_pretrained(resaved)
        AutoTokenizer.from_pretrained(source).save_pretrained(resaved)
        source = resaved
    subprocess.run(
        [sys.executable, LLAMA_CPP_CONVERTER, source, "--outtype", weight_type, "--outfile", out], check=True
    )


def _quantize_gguf(weight_type: str, model: str, out: Path) -> None:
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weight_type}")
    if llama_cpp.llama_model_quantize(bytes(converted(model, "f16.gguf")), bytes(out), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not quantize {model} to {weight_type}")


def _to_ctranslate2(model: str, out: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(model_folder(model))).convert(str(out), quantization="int8")


def _to_openvino(weights: str, model: str, out: Path) -> None:
    options = ["--task", "text-generation-with-past", "--weight-format", weights]
    command = [PEERS_VENV / "bin" / "optimum-cli", "export", "openvino", "--model", model_folder(model), *options, out]
    subprocess.run(command, check=True, env=os.environ | NO_TELEMETRY)


CONVERTERS: dict[str, Callable[[str, Path], None]] = {
    "f16.gguf": partial(_to_gguf, "f16"),
    "bf16.gguf": partial(_to_gguf, "bf16"),
    "q8_0.gguf": partial(_quantize_gguf, "Q8_0"),
    "q4_0.gguf": partial(_quantize_gguf, "Q4_0"),
    "ctranslate2-int8": _to_ctranslate2,
    "openvino-int8": partial(_to_openvino, "int8"),
    "openvino-fp32": partial(_to_openvino, "fp32"),  # Rounded to bf16 when it is compiled.
}


def convert_all(converters: dict[str, Callable[[str, Path], None]], model: str, *format_names: str) -> None:
    cache = model_cache(model)
    for name in format_names:
        if not (cache / name).exists():
            # Renamed into place, so an interrupted conversion is never taken for a whole one.
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                converters[name](model, Path(scratch) / name)
                (Path(scratch) / name).rename(cache / name)


if __name__ == "__main__":
    convert_all(CONVERTERS, *sys.argv[1:])
