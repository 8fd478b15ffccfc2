#!/usr/bin/env bash
# Sets up .venv, then runs the tests. --quick runs a subset, and other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
[[ ${1-} == --quick ]] && set -- -m 'not slow and not long' "${@:2}"
unset PYTHONDONTWRITEBYTECODE  # Each of the many processes would compile the package again.
exec .venv/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
