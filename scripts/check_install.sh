#!/usr/bin/env bash
# Installs a wheel, and then this repository's last commit by its git URL, into clean environments with no vLLM,
# and runs `lowvram measure` in each.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
"$repository/scripts/setup.sh"
uv=("$repository/.venv/bin/uv" --quiet --native-tls)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$repository" source
"${uv[@]}" build --wheel --python "$repository/.venv/bin/python" --out-dir wheels source
rm -rf source
for package in wheels/*.whl "git+file://$repository"; do
    echo "== $package"
    "${uv[@]}" venv --clear --python "$repository/.venv/bin/python" environment
    "${uv[@]}" pip install --python environment/bin/python "$package"
    environment/bin/lowvram measure HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
done
