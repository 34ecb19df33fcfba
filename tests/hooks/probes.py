"""Evaluates hooks apart from attention, for a grid of pairs: by `run`, and through the text of either emitter."""

import ctypes
import itertools
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from jitattn.compiler import compile_rendered
from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.compiler.source import TEMPLATES, Source
from jitattn.core.problem import Layout
from jitattn.hooks.codegen import captures
from jitattn.hooks.codegen import cuda as cuda_hooks
from jitattn.hooks.codegen import triton as triton_hooks
from jitattn.hooks.eager import run
from jitattn.runtime import interpreter, kernel, launcher
from jitattn.runtime.launch import Launch
from tests.emulator import device

B = 1
RUN = 4  # keys that the CUDA text checks at once


class Grid(NamedTuple):
    """Results are (heads, queries, keys)."""

    heads: int = 2
    first_query: int = 0
    queries: int = 16
    first_key: int = 0
    keys: int = 16

    def indices(self):
        starts, counts = (B, 0, self.first_query, self.first_key), (1, self.heads, self.queries, self.keys)
        b, h, q, kv = (torch.arange(count).add(start).int() for start, count in zip(starts, counts, strict=True))
        return b.view(1, 1, 1), h.view(-1, 1, 1), q.view(1, -1, 1), kv.view(1, 1, -1)

    def scores(self):
        return torch.randn(self.heads, self.queries, self.keys, generator=torch.Generator().manual_seed(0))


def name_of(bound):
    (name,) = bound.hooks.results
    return name


# With AVX-512, oneDNN's gelu of infinity is NaN. Torch's own is infinity on every CPU.
@torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
def by_run(bound, grid):
    scores = grid.scores()
    if bound.score_mod:
        result, outside = run(bound.score_mod, scores, *grid.indices())
    else:
        kept, outside = run(*bound.mask_mods, *grid.indices())
        result = scores.where(kept, -torch.inf)
    result = result.float().expand_as(scores)
    return result if outside is None else result.masked_fill(outside, torch.nan)


def by_scalars(hook, grid):
    """What a score_mod means: plain torch, on one pair at a time."""
    scores = grid.scores()
    pairs = itertools.product(*(index.flatten() for index in grid.indices()))
    each = (hook(score.clone(), *map(torch.clone, pair)) for score, pair in zip(scores.flatten(), pairs, strict=True))
    return torch.tensor([float(result) for result in each]).view_as(scores)


def values_of(bound):
    layouts = [Layout(each.shape, each.stride(), str(each.dtype).removeprefix("torch.")) for each in bound.tensors]
    pointers = {f"captured{index}": tensor for index, tensor in enumerate(bound.tensors)}
    return pointers, captures.values(bound.hooks, layouts, bound.numbers)


_OWN = (Parameter("scores", "pointer", "fp32"), Parameter("first_query", "i32"), Parameter("first_key", "i32"))
_C_TYPES = {"pointer": "const char*", "i32": "int", "i64": "i64", "f32": "float"}
_HEADERS = 'constexpr int CAPABILITY = 90;\n#include "common/hooks/loads.cuh"\n#include "common/hooks/spans.cuh"\n'
_HOST_PROBE = """
extern "C" int probe{number}(const Params& p, const int* grid, float* checked, float* unchecked, const Region* own) {{
  regions = own, faults = 0;
  int runs_inside = 0;
  for (int h = 0; h < grid[0]; h++)
    for (int row = 0; row < grid[2]; row++)
      for (int column = 0; column < grid[4]; column += {run}) {{
        const int q = grid[1] + row, first = grid[3] + column;
        const bool inside = {name}_is_inside(p, {b}, h, q, first, first + {run} - 1);
        runs_inside += inside;
        for (int offset = 0; offset < {run}; offset++, checked++, unchecked++) {{
          *checked = {name}(p, {b}, h, q, first)(*checked, offset);
          *unchecked = inside ? {name}_inside(p, {b}, h, q, first)(*unchecked, offset) : *checked;
        }}
      }}
  return faults ? -1 : runs_inside;
}}
"""


def _cuda_text(bound, parameters, probe):
    fields = " ".join(f"{_C_TYPES[each.kind]} {each.name};" for each in parameters)
    return f"struct Params {{ const void* counters; {fields} }};\n{cuda_hooks.source(bound.hooks)}{probe}"


def _host_probe(bound):
    probe = _HOST_PROBE.format(number=bound.number, name=name_of(bound), b=B, run=RUN)
    return f"namespace graph{bound.number} {{\n{_cuda_text(bound, cuda_hooks.parameters(bound.hooks), probe)}}}\n"


class HostBuild:
    """The CUDA text of some hooks, built by g++. Undefined behaviour traps, and a stray read is counted."""

    def __init__(self, bounds, folder):
        self._numbers = {bound.hooks: bound.number for bound in bounds}
        probes = {bound.number: _host_probe(bound) for bound in bounds}
        (folder / "probes.cc").write_text(_HEADERS + "".join(probes.values()))
        options = ["-std=c++20", "-shared", "-fPIC", "-ffp-contract=off", "-fsanitize-undefined-trap-on-error"]
        options += ["-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero"]
        options += [f"-I{Path(__file__).with_name('host')}", f"-I{TEMPLATES / 'cuda'}"]
        subprocess.run(["g++", *options, "probes.cc", "-o", "probes.so"], cwd=folder, check=True)
        self._library = ctypes.CDLL(str(folder / "probes.so"))

    def __call__(self, bound, grid):
        return self.with_runs_inside(bound, grid)[0]

    def with_runs_inside(self, bound, grid):
        pointers, values = values_of(bound)
        values |= {name: tensor.data_ptr() for name, tensor in pointers.items()}
        counters, parameters = torch.zeros(2), cuda_hooks.parameters(bound.hooks)
        layout = "".join({"pointer": "P", "i32": "i", "i64": "q", "f32": "f"}[each.kind] for each in parameters)
        block = struct.pack(f"P{layout}", counters.data_ptr(), *(values[each.name] for each in parameters))
        regions = [end for tensor in (counters, *bound.tensors) if tensor.numel() for end in _extent(tensor)]
        arrays = [torch.tensor(grid, dtype=torch.int32), grid.scores(), grid.scores(), torch.tensor([*regions, 0, 0])]
        probe = self._library[f"probe{self._numbers[bound.hooks]}"]
        runs_inside = probe(block, *(ctypes.c_void_p(array.data_ptr()) for array in arrays))
        assert runs_inside >= 0, "the hook read memory outside its tensors"
        torch.testing.assert_close(arrays[2], arrays[1], rtol=0, atol=0, equal_nan=True)
        return arrays[1], runs_inside


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


_TRITON_PROBE = """
@triton.jit
def probe(scores, first_query, first_key, {names}):
    rows, columns = tl.program_id(0) * {rows} + tl.arange(0, {rows})[:, None], tl.arange(0, {grid.keys})[None, :]
    b, h, q_idx = tl.full([], {b}, tl.int32), rows // {grid.queries}, first_query + rows % {grid.queries}
    scores += rows * {grid.keys} + columns
    is_real = h < {grid.heads}
    tl.store(scores, {name}(tl.load(scores, is_real), b, h, q_idx, first_key + columns, {names}), is_real)
"""


def triton_probe(bound, grid, arch="sm_80", rows=0):
    """A block has one head's rows, unless `rows` says otherwise."""
    parameters = triton_hooks.parameters(bound.hooks)
    names = ", ".join(each.name for each in parameters)
    probe = _TRITON_PROBE.format(names=names, name=name_of(bound), grid=grid, rows=rows or grid.queries, b=B)
    library = [(TEMPLATES / "triton" / name).read_text() for name in ("floats.py", "hook_operations.py")]
    text = "\n".join((*library, triton_hooks.source(bound.hooks), probe))
    return Source(Recipe("probe", "triton", arch, "", "probe", (), _OWN + parameters, 128, generated=text), text, ())


def by_triton(bound, grid):
    source = triton_probe(bound, grid, rows=1 << (grid.heads * grid.queries - 1).bit_length())
    (pointers, values), scores = values_of(bound), grid.scores()
    with mock.patch.object(interpreter, "render", lambda _: source):
        interpreter.run(Launch(source.recipe, (1, 1, 1), values | grid._asdict()), {"scores": scores, **pointers})
    return scores


_DEVICE_PROBE = """
extern "C" __global__ void probe(const __grid_constant__ Params p) {{
  const int row = threadIdx.x / {grid.keys}, column = threadIdx.x % {grid.keys}, h = blockIdx.x;
  const int q = p.first_query + row, first = p.first_key + column / {run} * {run}, offset = column % {run};
  float& score = ((float*)p.scores)[h * blockDim.x + threadIdx.x];
  const bool inside = {name}_is_inside(p, {b}, h, q, first, first + {run} - 1);
  score = inside ? {name}_inside(p, {b}, h, q, first)(score, offset) : {name}(p, {b}, h, q, first)(score, offset);
}}
"""


def cuda_probe(bound, grid):
    parameters = _OWN + cuda_hooks.parameters(bound.hooks)
    probe = _DEVICE_PROBE.format(name=name_of(bound), grid=grid, b=B, run=RUN)
    text, folder = _HEADERS + _cuda_text(bound, parameters, probe), TEMPLATES / "cuda"
    headers = tuple((str(path.relative_to(folder)), path.read_text()) for path in sorted(folder.rglob("*.cuh")))
    parameters, flags = (Parameter("counters", "counters"), *parameters), ("-std=c++17", "--use_fast_math")
    recipe = Recipe("probe", "cuda", "sm_90a", "", "probe", (), parameters, grid.queries * grid.keys, 0, flags, text)
    return Source(recipe, text, headers)


def by_emulator(source, bound, grid, monkeypatch):
    """The compiled text, with its assembly."""
    device.install(monkeypatch, source.recipe.arch)
    monkeypatch.setattr(device, "render", lambda _: source)
    return _launched(device.obtain(source.recipe), bound, grid, "cpu")


def by_gpu(source, bound, grid):
    return _launched(compile_rendered(source).artifact, bound, grid, "cuda")


def _launched(artifact, bound, grid, place):
    pointers, values = values_of(bound._replace(tensors=[tensor.to(place) for tensor in bound.tensors]))
    scores = grid.scores().to(place)
    launch = Launch(None, (grid.heads, 1, 1), values | grid._asdict())
    launcher.launch(kernel.Kernel(artifact, 0).pack(launch, ("scores", *pointers)), scores, *pointers.values())
    return scores.cpu()
