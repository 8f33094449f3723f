"""Where the peers and the files made for them live."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

BENCHMARKS = Path(__file__).resolve().parents[1]
REPO = BENCHMARKS.parent
PEERS_VENV = REPO / ".venv-peers"
PEERS_PYTHON = PEERS_VENV / "bin" / "python"
LLAMA_CPP_SOURCE = PEERS_VENV / "llama-cpp-python"
LLAMA_CPP_CONVERTER = LLAMA_CPP_SOURCE / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
CACHE = Path.home() / ".cache" / "mtnlg" / "benchmarks"
FOLDER_VARIABLE = "GENBENCH_MODEL_FOLDER"  # Tells a worker where its model is: the peers' environment has no mtnlg.


@cache
def model_folder(model: str) -> Path:
    """The Hugging Face folder of a hub name or a local path."""
    if Path(model).is_dir():
        return Path(model).resolve()
    if FOLDER_VARIABLE in os.environ:
        return Path(os.environ[FOLDER_VARIABLE])
    from mtnlg.loader import find_model

    return find_model(model).folder


def model_config(model: str) -> dict[str, Any]:
    return json.loads((model_folder(model) / "config.json").read_text())


def model_context(model: str) -> int:
    config = model_config(model)
    return config.get("n_positions") or config["max_position_embeddings"]


def model_cache(model: str) -> Path:
    name = str(Path(model).resolve()) if Path(model).is_dir() else model
    folder = CACHE / name.strip("/").replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
