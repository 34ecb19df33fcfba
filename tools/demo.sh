#!/usr/bin/env bash
# Sets up, warms up the sample config, then makes a real call, checks it and prints the times.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
python -m tools.demo
