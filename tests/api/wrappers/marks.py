"""Which backends a test runs on."""

import pytest

from tests.support.backends import BACKENDS, COMPILED, EMULATED_AMPERE, EMULATED_CUDA, INTERPRETER, ON_GPU


def _only(backends):
    params = [pytest.param(backend, id=backend.id, marks=backend.marks) for backend in backends]
    return pytest.mark.parametrize("backend", params, indirect=True)


on_gpu = _only(ON_GPU)
compiled = _only(COMPILED)
emulated_cuda, emulated_ampere = _only([EMULATED_CUDA]), _only([EMULATED_AMPERE])

# For tests that give a kernel nothing that others do not: the interpreter takes a second a call.
not_interpreted = _only(backend for backend in BACKENDS if backend is not INTERPRETER)


def skip_unserved(backend, pos_encoding_mode="NONE", **_):
    if backend.name == "cuda" and pos_encoding_mode == "ROPE_LLAMA":
        pytest.skip("the cuda backend leaves RoPE to triton")
