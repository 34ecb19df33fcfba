"""The backends that the suite runs on, and which cases each of them gets."""

import functools
import math
import os
from dataclasses import dataclass, replace

import pytest

from jitattn.core import devices, targets
from jitattn.core.targets import HOPPER


@functools.cache
def gpu_target():
    """Whose kernels the GPU runs, which JITATTN_ARCH can choose. Without a GPU, its tests are listed as for Hopper."""
    return targets.target_of(next(iter(devices.present_archs()), HOPPER))


def cuda_serves(case, arch):
    """The cases that the `cuda` backend must serve. It gets no others, and refusing one of these is a failure."""
    if case.fp8 and not case.softmax:
        return False
    rows = 64 if arch == HOPPER else 32
    short = case.max_seqlen == "exact" and max(queries for queries, _ in case.lengths) * case.group <= rows
    if case.blocks and case.cached and short:
        return False
    if arch != HOPPER:
        return not (case.qv or case.only_qv) and max(case.head_dim, case.value_dim) <= 256 and case.head_dim % 8 == 0
    plain = case.softmax and not (case.score_mod or case.mask_mod or case.blocks)
    if case.qv or case.only_qv:
        sizes = case.head_dim <= 64 and case.value_dim in (256, 512)
        return sizes and plain and not case.alibi and (case.scale or 0) >= 0
    widest = 512 if (plain and not case.alibi) or (short and case.cached and not case.blocks) else 256
    return max(case.head_dim, case.value_dim) <= widest and case.head_dim % 8 == 0


def served_on_this_gpu(cases):
    """For a test that takes several cases at once. Only Hopper's `cuda` backend serves every kind."""
    return [case for case in cases if cuda_serves(case, gpu_target())]


def tiles(case):
    """Roughly how many steps a tiled kernel takes, each of 64 rows and 64 keys."""
    return case.kv_heads * sum(
        math.ceil(queries * case.group / 64) * max(1, math.ceil(keys / 64)) for queries, keys in case.lengths
    )


@dataclass(frozen=True)
class Backend:
    id: str
    name: str  # for JITATTN_BACKEND
    device: str
    max_tiles: float = math.inf  # a larger case takes too long
    emulates: str = ""  # the target whose PTX it runs on the CPU

    @property
    def marks(self):
        return [pytest.mark.gpu] if self.device == "cuda" else []

    @property
    def arch(self):
        return self.emulates or gpu_target()

    @property
    def is_peer(self):
        return self.name in UNPROMISED

    def adapted(self, case):
        """FlashAttention-3 multiplies values that it has masked by zero, so they must be finite."""
        return replace(case, poison=300.0) if self.name == "flash_attn" else case

    def takes(self, case):
        if self.name == "cuda" and not cuda_serves(case, self.arch):
            return False
        return tiles(case) <= self.max_tiles and (self.name == "torch" or case.dtype != "float32")


TORCH = Backend("torch", "torch", "cpu", max_tiles=2000)
INTERPRETER = Backend("interpreter", "triton", "cpu", max_tiles=24)
CUDA = Backend("cuda", "cuda", "cuda")
TRITON = Backend("triton", "triton", "cuda")
TORCH_GPU = Backend("torch_gpu", "torch", "cuda")

# tests/emulator/test_emulator.py takes a sample. With TEST_EMULATED=1 they get every case that they can afford.
EMULATED_CUDA = Backend("emulated_cuda", "cuda", "cpu", max_tiles=1500, emulates="sm_90a")
EMULATED_SM80 = Backend("emulated_sm80", "cuda", "cpu", max_tiles=1500, emulates="sm_80")
EMULATED_SM86 = Backend("emulated_sm86", "cuda", "cpu", max_tiles=1500, emulates="sm_86")
EMULATED_AMPERE = Backend("emulated_ampere", "triton", "cpu", max_tiles=600, emulates="sm_80")
EMULATED_HOPPER = Backend("emulated_hopper", "triton", "cpu", max_tiles=600, emulates="sm_90a")
_EMULATED = EMULATED_CUDA, EMULATED_SM80, EMULATED_SM86, EMULATED_AMPERE, EMULATED_HOPPER
EMULATED = _EMULATED if os.environ.get("TEST_EMULATED") else ()

# Other libraries, each with the tests of what docs/backends.md says that it does not promise.
UNPROMISED = {
    "flash_attn": (
        "test_a_request_does_not_depend_on_its_batch",
        "test_a_neighbour_full_of_nan_changes_nothing",
        "test_unused_slots_change_no_bit",
    ),
    "flashinfer": ("test_a_request_does_not_depend_on_its_batch",),
    "xformers": ("test_a_request_does_not_depend_on_its_batch",),
}


def peer_on_cpu(name):
    """The library's own Python, over the plain kernels of tests/families/peers/stand_ins.py."""
    return Backend(f"{name}_cpu", name, "cpu", max_tiles=TORCH.max_tiles)


# They run only when named, as in TEST_PEERS=flash_attn,xformers: FlashInfer compiles for minutes.
PEERS = tuple(
    backend
    for name in filter(None, os.environ.get("TEST_PEERS", "").split(","))
    for backend in (Backend(name, name, "cuda"), peer_on_cpu(name))
)

OURS = (TORCH, INTERPRETER, CUDA, TRITON, TORCH_GPU, *EMULATED)
BACKENDS = (*OURS, *PEERS)
COMPILED = (CUDA, TRITON)
ON_GPU = (CUDA, TRITON, TORCH_GPU)
NATIVE = (TORCH, *ON_GPU, *PEERS)  # neither interpreted nor emulated


def on(*backends):
    params = [pytest.param(each, id=each.id, marks=each.marks) for each in backends]
    return pytest.mark.parametrize("backend", params, indirect=True)


def for_cases(cases, backends=BACKENDS, where=lambda backend, case: True):
    """Runs a test with each `case` on each `backend` that takes it."""
    pairs = [
        pytest.param(backend, backend.adapted(case), id=f"{backend.id}-{case}", marks=backend.marks)
        for case in cases
        for backend in backends
        if backend.takes(case) and where(backend, case)
    ]
    return pytest.mark.parametrize(("backend", "case"), pairs, indirect=["backend"])
