#!/usr/bin/env bash
# Installs a wheel, and then this repository's last commit by its git URL, each into an empty environment away from the
# checkout. Runs the demo in both, and checks what a package can lose: kernels, recipes, stubs and the page.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

check() {
    "${PYTHON:-python3}" -m venv venv
    venv/bin/pip install --quiet "$TORCH"
    venv/bin/pip install --quiet "$TORCH" "$1"
    venv/bin/python -m mtnlg_serve.demo | tee demo.log
    grep -q 'cpu (' demo.log  # The server names its back end.
    venv/bin/python -c 'from mtnlg_train.layers.native import native_kernels; assert native_kernels()'
    venv/bin/mtnlg-plan mt-nlg-530b --gpus 2240 --json | grep '"version"'
    ls venv/lib/*/site-packages/{mtnlg_train/recipes/mt-nlg-530b.yaml,mtnlg_serve/v1/service_pb2.pyi}
    for command in convert data eval plan serve train; do "venv/bin/mtnlg-$command" --version; done
    rm -rf venv
    echo "Passed: $1"
}

git clone --quiet "$checkout" source
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir wheel ./source
rm -rf source
check wheel/mtnlg-*.whl
check "git+file://$checkout"
