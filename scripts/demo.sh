#!/usr/bin/env bash
# Sets up .venv, then runs the stock loader and lowvram under one memory cap.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python scripts/demo.py "$@"
