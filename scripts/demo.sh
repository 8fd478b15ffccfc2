#!/usr/bin/env bash
# Sets up .venv, then runs the stock loader and lowvram under one memory cap.
set -euo pipefail
cd "$(dirname "$0")/.."

# The install and each start of the server take minutes, and print nothing meanwhile.
while sleep 25 &>/dev/null; do echo "  still at it, after $SECONDS seconds" >&2; done &
trap "kill $!" EXIT

scripts/setup.sh
.venv/bin/python scripts/demo.py "$@"
