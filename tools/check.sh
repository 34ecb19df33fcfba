#!/usr/bin/env bash
# Sets up, then runs the linters, builds the manual and runs the tests. Its arguments go to pytest.
set -euo pipefail
# Most modules of torch and transformers are never imported, so Python compiles those that are, and pip none.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE
source "$(dirname "$0")/environment.sh" --requirement tools/requirements.txt
ruff check .
ruff format --check .
lint-imports --no-logo

# Each of these keeps one core busy, so they run beside the tests.
slow_checks=$(mktemp)
trap 'rm -f "$slow_checks"' EXIT
{ mypy && mkdocs build --strict --quiet; } >"$slow_checks" 2>&1 &
status=0
pytest --quiet --numprocesses auto --dist worksteal "$@" || status=$?
wait $! || status=$?
cat "$slow_checks"
exit "$status"
