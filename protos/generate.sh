#!/bin/sh
# Regenerates the Python stubs: protos/generate.sh [OUTPUT_ROOT]. It needs the `test` extra's grpcio-tools.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-$root/serving}
protoc() {
    "${PYTHON:-$root/.venv/bin/python}" -m grpc_tools.protoc --python_out="$out" --pyi_out="$out" "$@"
}
# The mappings make the stubs import each other by their places in mtnlg_serve.
protoc "-Imtnlg_serve/v1=$root/protos/mtnlg/v1" --grpc_python_out="$out" mtnlg_serve/v1/service.proto
protoc "-Imtnlg_serve/api/triton=$root/protos/inference" mtnlg_serve/api/triton/inference.proto

# tritonclient puts the same names in protobuf's default pool, so these get a pool of their own.
stub=$out/mtnlg_serve/api/triton/inference_pb2.py
sed 's/_descriptor_pool\.Default()/_descriptor_pool.DescriptorPool()/' "$stub" >"$stub.new"
mv "$stub.new" "$stub"
