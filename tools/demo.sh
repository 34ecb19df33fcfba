#!/usr/bin/env bash
# Sets up, warms up the sample config, then calls its kernels and checks them. It keeps its files in .venv and build/.
set -euo pipefail
source "$(dirname "$0")/environment.sh" pytest  # the emulator is part of the tests
python -m tools.demo
