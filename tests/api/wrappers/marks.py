"""Which backends a test runs on."""

import pytest

from tests.support.backends import BACKENDS, COMPILED, EMULATED_AMPERE, EMULATED_CUDA, INTERPRETER, ON_GPU, on

on_gpu = on(*ON_GPU)
compiled = on(*COMPILED)
emulated_cuda, emulated_ampere = on(EMULATED_CUDA), on(EMULATED_AMPERE)

# For tests that give a kernel nothing that others do not: the interpreter takes a second a call.
not_interpreted = on(*(backend for backend in BACKENDS if backend is not INTERPRETER))


def skip_unserved(backend, pos_encoding_mode="NONE", **_):
    if backend.name == "cuda" and pos_encoding_mode == "ROPE_LLAMA":
        pytest.skip("the cuda backend leaves RoPE to triton")
