# Sourced by demo.sh and check.sh: makes .venv in the checkout, installs jitattn into it and activates it.
# Its arguments go to pip as further requirements.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
pip install --quiet torch==2.13.0
pip install --quiet --constraint tools/constraints.txt --editable ".[cu13]" numpy "$@"
