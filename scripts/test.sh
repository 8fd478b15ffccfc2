#!/usr/bin/env bash
# Sets up .venv, then runs the tests. Arguments go to pytest: -m 'not slow' is the quick subset.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
