#!/usr/bin/env bash
# Installs this repository's last commit, as a wheel and by its git URL, into clean environments with no vLLM and the
# newest libraries. With the [diffusers] extra, each must plan, measure and paint a tiny Qwen-Image-2.1.
# It needs Python and git, and about 8 GB of disk.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH # the checkout must not stand in for the install

python3 -m venv tools
tools/bin/pip install --quiet --disable-pip-version-check --constraint "$repository/constraints.txt" uv
uv=(tools/bin/uv --quiet --system-certs)
install=("${uv[@]}" pip install --python environment/bin/python)
new_environment() { "${uv[@]}" venv --clear --python tools/bin/python environment; }

git clone --quiet "$repository" source
"${uv[@]}" build --wheel --python tools/bin/python --out-dir wheels source
wheel=$(echo "$work"/wheels/*.whl)
commit=$(git -C source rev-parse HEAD)
# An environment of their own, so that what the writers need cannot hide a gap in the extra.
new_environment
"${install[@]}" "$wheel[diffusers]"
environment/bin/python source/tests/install/inputs.py inputs
cp source/tests/install/paint.py .
rm -rf source

echo "== with no extra, a missing library is one message"
new_environment
"${install[@]}" "$wheel"
status=0
environment/bin/lowvram plan inputs/tiny 2>refusal || status=$?
cat refusal
[[ $status == 2 ]]
grep -qF "pip install '.[diffusers]'" refusal
if grep -q Traceback refusal; then exit 1; fi

files=(--component transformer=inputs/dit.gguf --lora inputs/lora.safetensors)
for url in "file://$wheel" "git+file://$repository@$commit"; do
    echo "== $url"
    new_environment
    "${install[@]}" "lowvram-init[diffusers] @ $url"
    environment/bin/lowvram plan inputs/tiny --quantization int8 --vram 4GiB
    environment/bin/lowvram measure inputs/tiny --quantization int8 "${files[@]}"
    environment/bin/python paint.py inputs
done
echo "Both installs work."
