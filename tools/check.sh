#!/usr/bin/env bash
# Sets up, then runs ruff, mypy and the tests. Its arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" --requirement tools/requirements.txt
ruff check .
ruff format --check .
mypy
pytest --quiet --numprocesses auto "$@"
