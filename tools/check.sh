#!/usr/bin/env bash
# Sets up, then runs the linters, builds the manual and runs the tests. Its arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" --requirement tools/requirements.txt
ruff check .
ruff format --check .
lint-imports --no-logo
mypy
mkdocs build --strict --quiet
pytest --quiet --numprocesses auto --dist worksteal "$@"
