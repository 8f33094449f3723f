#!/usr/bin/env bash
# Install the engines that generate.py and encode.py compare us with into .venv-peers. Needs cmake and a C++ compiler.
# With --encoders, only those of encode.py, which need neither.
# With --other-builds, and on any CPU with AMX, llama.cpp is also built without AMX, and by clang if that is installed.
set -euo pipefail

venv="$(cd "$(dirname "$0")/.." && pwd)/.venv-peers"
llama_cpp_python=0.3.38
llama_source="$venv/llama-cpp-python"

[ -d "$venv" ] || "${PYTHON:-python3}" -m venv "$venv"
pip() { "$venv/bin/python" -m pip "$@"; }

pip install torch==2.13.0
# optimum-intel caps transformers and huggingface_hub.
common=(torch==2.13.0 transformers==5.5.4 'huggingface_hub<1.22' openvino==2026.4.1 nncf==3.4.0)
pip install "${common[@]}" onnx==1.24.0 onnxruntime==1.32.0
if [ "${1:-}" = --encoders ]; then
    echo "The encoders' peers are ready in $venv"
    exit
fi
pip install "${common[@]}" ctranslate2==4.9.4 openvino-genai==2026.4.1.0 openvino-tokenizers==2026.4.1.0 \
    optimum==2.3.0 diskcache matplotlib requests sentencepiece
# It also asks for torchvision, which text models never import and which would replace torch.
pip install --no-deps optimum-intel==2.2.0

# llama.cpp is compiled for this CPU. Its source stays, for the GGUF converter and the Python bindings.
if ! grep -sqx "Version: $llama_cpp_python" "$llama_source/PKG-INFO"; then
    scratch="$(mktemp -d)"
    trap 'rm -rf "$scratch"' EXIT
    pip download --no-deps --no-binary llama-cpp-python --dest "$scratch" "llama-cpp-python==$llama_cpp_python"
    tar -xf "$scratch"/*.tar.gz -C "$scratch"
    rm -rf "$llama_source"
    mv "$scratch/llama_cpp_python-$llama_cpp_python" "$llama_source"
fi
build_llama() {
    local folder="$llama_source/$1"
    shift
    cmake -S "$llama_source/vendor/llama.cpp" -B "$folder" \
        -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON \
        -DLLAMA_BUILD_{APP,COMMON,EXAMPLES,SERVER,TESTS,TOOLS}=OFF "$@"
    cmake --build "$folder" --target llama --parallel "$(nproc)"
}
build_llama build
# gcc 12's build has crashed on a Xeon with AMX. generate.py tries every build that it finds.
if [ "${1:-}" = --other-builds ] || grep -qw amx_tile /proc/cpuinfo; then
    if [ "$(uname -m)" = x86_64 ]; then
        build_llama build-no-amx -DCMAKE_{C,CXX}_FLAGS='-mno-amx-tile -mno-amx-int8 -mno-amx-bf16'
    fi
    if command -v clang++ > /dev/null; then
        build_llama build-clang -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++
    fi
fi
ln -sfn ../build/bin "$llama_source/llama_cpp/lib"
site_packages="$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
echo "$llama_source" > "$site_packages/llama_cpp_python.pth"

# The benchmark sets this for every process too. OpenVINO's own opt-out command would report the choice.
OPENVINO_TELEMETRY_OPTOUT=1 "$venv/bin/python" -c 'import ctranslate2, llama_cpp, openvino_genai, transformers'
echo "The peers are ready in $venv"
