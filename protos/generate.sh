#!/bin/sh
# Regenerates the Python stubs: protos/generate.sh [OUTPUT_ROOT]. It needs the `test` extra's grpcio-tools.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-$root/serving}
# The mapping makes the stubs import each other as mtnlg_serve.v1.
"${PYTHON:-$root/.venv/bin/python}" -m grpc_tools.protoc "-Imtnlg_serve/v1=$root/protos/mtnlg/v1" \
    --python_out="$out" --pyi_out="$out" --grpc_python_out="$out" mtnlg_serve/v1/service.proto
