# Sourced by demo.sh and check.sh: makes .venv in the checkout, installs jitattn into it and activates it.
# Its arguments go to pip as further requirements. An active environment lends its torch, and is never changed.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$PWD/build/cache/triton}
export CUDA_CACHE_PATH=${CUDA_CACHE_PATH:-$PWD/build/cache/cuda}
export MPLCONFIGDIR=${MPLCONFIGDIR:-$PWD/build/cache/matplotlib}

# A cache that the user has configured for pip still wins.
pip_install() { XDG_CACHE_HOME=$PWD/build/cache python -m pip install "$@"; }
only_news() { sed --unbuffered '/^Requirement already satisfied/d'; }

# Sets torch_version, torch_build and torch_folder, or fails if the given Python has no torch that jitattn supports.
find_torch() {
  read -r torch_version torch_build torch_folder < <("$1" -B - 2>/dev/null <<'PYTHON'
import importlib.metadata, pathlib, re, torch
if torch.__version__ >= re.search(r'"torch>=([\d.]+)', pathlib.Path("pyproject.toml").read_text())[1]:
    build = "gpu" if torch.version.cuda or torch.version.hip else "cpu"
    print(importlib.metadata.version("torch"), build, pathlib.Path(torch.__file__).parents[1])
PYTHON
  )
}

active_python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
if [ ! -x .venv/bin/python ]; then
  echo "==> Making .venv with $active_python"
  "$active_python" -m venv .venv
fi
source .venv/bin/activate
torch_link=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torch-elsewhere.pth

# The last check fails where the two Pythons are of different versions.
link_torch() { find_torch "$active_python" && echo "$torch_folder" >"$torch_link" && find_torch python; }

if ! find_torch python && ! link_torch; then
  rm -f "$torch_link"
  echo "==> Installing torch 2.13.0 into .venv. Unless pip is set up to find another build, that is the CUDA one:"
  echo "    about 3 GB to download and 5 GB on disk. To use a torch that you have, stop and activate its environment."
  pip_install torch==2.13.0
  find_torch python || { python -c 'import torch'; exit 1; }
fi
echo "==> Using torch $torch_version in $torch_folder"

echo "==> Installing jitattn into .venv, and compiling its launcher"
if [ -e "$torch_link" ] && [ $# -gt 0 ]; then
  # pip would count the other environment's pytest as installed, and .venv would get no command for it.
  mv "$torch_link" "$torch_link.off"
  pip_install --no-deps "$@" | only_news
  mv "$torch_link.off" "$torch_link"
fi
# A GPU build of torch brings its own compilers. Naming its version keeps pip from replacing it.
project=(--editable .)
[ "$torch_build" = gpu ] || project=(--editable ".[cu13]" --constraint tools/constraints.txt)
pip_install "torch==$torch_version" "${project[@]}" "$@" | only_news
