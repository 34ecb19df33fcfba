#!/usr/bin/env bash
# Builds a wheel that runs on glibc 2.28 (RHEL 8, Debian 10, Ubuntu 20.04 and later), for a site's own package mirror.
#
#     tools/build_wheel.sh [OUTPUT_FOLDER]
#
# It needs Python, and either a host of that age, such as a manylinux_2_28 container, or micromamba, mamba or conda,
# which fetches a compiler with that glibc's headers from conda-forge.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
output=${1:-$root/dist}
glibc=2.28
machine=$(uname -m)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work/venv"
export PATH=$work/venv/bin:$PATH
pip install --quiet auditwheel patchelf wheel

newest=$(printf '%s\n' "$glibc" "$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)" | sort -V | tail -n 1)
if [ "$newest" != "$glibc" ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "This host's glibc is $newest. Install micromamba, or run this in a manylinux_2_28 container." >&2
    exit 1
  }
  platform=linux-${machine/x86_64/64}
  "$conda" create --yes --quiet --prefix "$work/toolchain" --override-channels --channel conda-forge \
    "gxx_impl_$platform=12" "sysroot_$platform=$glibc"
  export CXX=$work/toolchain/bin/$machine-conda-linux-gnu-g++
  # Those hosts' C++ library is older than this compiler's, so the launcher carries a private copy of what it uses.
  export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL -s"
fi

pip wheel --quiet --no-deps --wheel-dir "$work/built" "$root"

# conda's compiler writes its own temporary folder into the library's search path, where anyone could later put a library.
wheel unpack --dest "$work/unpacked" "$work"/built/*.whl
patchelf --remove-rpath "$work"/unpacked/*/jitattn/runtime/liblauncher.so
wheel pack --dest-dir "$work" "$work"/unpacked/*

# auditwheel refuses a wheel that needs a newer symbol. libtvm_ffi.so comes from its own package.
auditwheel repair --plat "manylinux_${glibc/./_}_$machine" --only-plat --exclude libtvm_ffi.so \
  --wheel-dir "$output" "$work"/*.whl
