"""Where the peers and the files made for them live."""

from functools import cache
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1]
REPO = BENCHMARKS.parent
PEERS_VENV = REPO / ".venv-peers"
PEERS_PYTHON = PEERS_VENV / "bin" / "python"
LLAMA_CPP_SOURCE = PEERS_VENV / "llama-cpp-python"
LLAMA_CPP_CONVERTER = LLAMA_CPP_SOURCE / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
CACHE = Path.home() / ".cache" / "mtnlg" / "benchmarks"


@cache
def model_folder(model: str) -> Path:
    """The Hugging Face folder of a hub name or a local path."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model).resolve()
    patterns = [
        "config.json",
        "generation_config.json",
        "*token*.json",
        "vocab.*",
        "merges.txt",
        "model*.safetensors*",
    ]
    return Path(snapshot_download(model, allow_patterns=patterns))


def model_cache(model: str) -> Path:
    name = str(Path(model).resolve()) if Path(model).is_dir() else model
    folder = CACHE / name.strip("/").replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
