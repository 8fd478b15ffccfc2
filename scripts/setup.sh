#!/usr/bin/env bash
# Makes .venv with all that the tests, the demo and the benchmarks need. Does nothing when it is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$(cat pyproject.toml constraints.txt scripts/setup.sh | sha256sum)
[[ -f .venv/installed && $(<.venv/installed) == "$wanted" ]] && exit

command -v g++ >/dev/null || { echo "The software card needs g++. Install it, then run this again." >&2; exit 1; }
echo "Setting up .venv. This happens once, and takes a few minutes and about 10 GB." >&2
[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

# With bytecode, each of the many processes that import vLLM starts sooner.
install=(.venv/bin/uv pip install --quiet --system-certs --compile-bytecode --python .venv/bin/python)
echo "Installing PyTorch, vLLM and vLLM-Omni, and compiling their bytecode ..." >&2
"${install[@]}" --constraint constraints.txt --editable '.[serve,dev,bench]'
# vLLM-Omni pins a diffusers that lacks Qwen-Image-2.1, so the test pipelines are written by a newer one.
echo "Installing a newer diffusers, which writes the test pipelines ..." >&2
"${install[@]}" --no-deps --target .venv/diffusers-next diffusers==0.43.0
# DiffSynth's models take the original names of the video families, so the tests use them as oracles.
"${install[@]}" --no-deps --target .venv/oracles diffsynth==2.1.12
echo "Compiling the software card ..." >&2
TORCH_EXTENSIONS_DIR=$PWD/.venv/softcard-build PATH=$PWD/.venv/bin:$PATH PYTHONPATH=$PWD/tests/rig SOFTCARD_MIB=1 \
    TORCH_CPP_LOG_LEVEL=ERROR python -W ignore -c 'import torch'
echo "$wanted" >.venv/installed
