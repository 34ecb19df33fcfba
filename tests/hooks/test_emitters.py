"""The CUDA text, built for the host, and the Triton text, interpreted, give what torch gives."""

import random

import pytest
import torch

from jitattn.compiler import compile_rendered
from jitattn.core import targets
from jitattn.hooks.codegen import cuda as cuda_hooks
from jitattn.hooks.codegen import triton as triton_hooks
from jitattn.hooks.ir.operations import OPERATIONS
from jitattn.hooks.trace.tracer import bind
from tests.hooks import programs
from tests.hooks.probes import RUN, Grid, HostBuild, by_emulator, by_gpu, by_run, by_triton, cuda_probe, triton_probe

PAIRS = [(dtype, dtype) for dtype in programs.DTYPES]
PAIRS += [
    (torch.uint8, torch.int8),
    (torch.int32, torch.int64),
    (torch.int64, torch.float16),
    (torch.bool, torch.int32),
]
PAIRS += [(torch.bfloat16, torch.float16)]


def table(expressions, first, second):
    expressions = list(programs.accepted(expressions, first, second))
    return expressions, bind(programs.by_head(expressions, first, second), ())


def exact_table(first, second):
    are_integers = not (first.is_floating_point or second.is_floating_point)
    return table(programs.EXACT + programs.EXACT_FOR_INTEGERS * are_integers, first, second)


def approximate_table(is_compared):
    """A result that is then compared takes the slower forms."""
    form = "torch.where((x := {}) == 12345, 0, x)" if is_compared else "{}"
    return table(map(form.format, programs.APPROXIMATE), torch.float32, torch.float32)


def random_hook(seed):
    hook = programs.random_hook(seed)
    return bind(None, (hook,)) if seed % 2 else bind(hook, ())


SEEDS = range(20)


@pytest.fixture(scope="module")
def by_cuda(tmp_path_factory):
    tables = [*(exact_table(*pair) for pair in PAIRS), *map(approximate_table, (False, True))]
    bounds = [*(bound for _, bound in tables), *map(random_hook, SEEDS)]
    bounds += [bind(programs.random_lookup(seed), ()) for seed in SEEDS]
    return HostBuild(bounds, tmp_path_factory.mktemp("host"))


@pytest.fixture(params=["cuda", "triton"])
def emitted(request):
    return by_triton if request.param == "triton" else request.getfixturevalue("by_cuda")


def differing(expressions, found, wanted, tolerance=0.0):
    close = torch.isclose(found, wanted, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
    return [
        f"{expression} at {(~same).nonzero()[0].tolist()}: {some[~same][0]}, not {others[~same][0]}"
        for expression, same, some, others in zip(expressions, close, found, wanted, strict=True)
        if not same.all()
    ]


@pytest.mark.parametrize(("first", "second"), PAIRS, ids=str)
@pytest.mark.sampled(every=5)
def test_exact_operations_on_edge_values(emitted, first, second):
    expressions, bound = exact_table(first, second)
    grid = Grid(heads=len(expressions))
    assert not (faults := differing(expressions, emitted(bound, grid), by_run(bound, grid))), faults


@pytest.mark.parametrize("is_compared", [False, True])
def test_approximate_operations_on_edge_values(emitted, is_compared):
    expressions, bound = approximate_table(is_compared)
    grid = Grid(heads=len(expressions))
    assert not (faults := differing(expressions, emitted(bound, grid), by_run(bound, grid), 2e-6)), faults


@pytest.mark.parametrize(
    ("hook", "is_exact"),
    [
        (lambda score, b, h, q_idx, kv_idx: score + q_idx / kv_idx, True),
        (lambda score, b, h, q_idx, kv_idx: score + (q_idx - kv_idx) / 7, True),
        (lambda score, b, h, q_idx, kv_idx: (score / 7).floor(), True),
        (lambda score, b, h, q_idx, kv_idx: score + (q_idx - kv_idx) / 64, False),
        (lambda score, b, h, q_idx, kv_idx: score / 7, False),
        (lambda score, b, h, q_idx, kv_idx: score / RUN, False),
        (lambda score, b, h, q_idx, kv_idx: score * torch.sigmoid(q_idx - kv_idx), False),
    ],
)
def test_a_division_is_exact_unless_its_operands_are_not(hook, is_exact):
    """Only a GPU has the approximate division, so no other test here can tell the two apart."""
    hooks = bind(hook, ()).hooks
    assert ("hook::div(" in cuda_hooks.source(hooks)) == ("tl.div_rn(" in triton_hooks.source(hooks)) == is_exact


def test_the_tables_hold_every_operation():
    tables = [*(exact_table(*pair) for pair in PAIRS), approximate_table(False)]
    assert {node.operation for _, bound in tables for node in bound.hooks.nodes} >= set(OPERATIONS) - {"detach"}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_hooks(emitted, seed):
    bound, grid = random_hook(seed), Grid(first_query=-3)
    text = (bound.score_mod or bound.mask_mods[0]).__doc__
    assert differing("01", emitted(bound, grid), by_run(bound, grid), 1e-6) == [], text


def test_a_run_of_keys_goes_unchecked_only_if_it_is_inside(by_cuda):
    """The probe fails on a stray read, and on any difference between the two ways."""
    inside = runs = 0
    extremes = [0, 1, -1, 3, 9, -4, 2**31 - 1, 2**31 - 6, -(2**31), 5 - 2**31]
    for seed in SEEDS:
        hook, choose = programs.random_lookup(seed), random.Random(seed).choice
        for attempt in range(8):
            bound = bind(hook, ())
            grid = Grid(
                2, choose([0, -5, 2**31 - 16, -(2**31)] if attempt else [0]), 16, choose([0, 0, 2**31 - 16]), 16
            )
            found, runs_inside = by_cuda.with_runs_inside(bound, grid)
            assert differing("01", found, by_run(bound, grid)) == [], hook.__doc__
            inside, runs = inside + runs_inside, runs + found.numel() // RUN
            hook.__globals__["numbers"] = [choose(extremes) for _ in range(4)]
    assert 0.1 < inside / runs < 0.9


TABLES = [programs.edge_values(dtype) for dtype in programs.DTYPES]


def every_load(score, b, h, q_idx, kv_idx):
    """For each dtype, a load that a key decides, and one that the pair does."""
    for head, each in enumerate(TABLES):
        chosen = torch.where(q_idx < 2, each[kv_idx + 2], each[q_idx * 3 - kv_idx])
        score = torch.where(h == head, programs.digest(chosen), score)
    return score


@pytest.mark.parametrize("probe", [cuda_probe, triton_probe])
def test_every_load_as_compiled(monkeypatch, probe):
    bound, grid = bind(every_load, ()), Grid(heads=len(TABLES), queries=8)
    found = by_emulator(probe(bound, grid), bound, grid, monkeypatch)
    assert not (faults := differing(programs.DTYPES, found, by_run(bound, grid))), faults


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32], ids=str)
def test_exact_operations_as_nvrtc_compiles_them(monkeypatch, dtype):
    expressions, bound = exact_table(dtype, dtype)
    grid = Grid(heads=len(expressions))
    found = by_emulator(cuda_probe(bound, grid), bound, grid, monkeypatch)
    assert not (faults := differing(expressions, found, by_run(bound, grid))), faults


@pytest.mark.parametrize("probe", [cuda_probe, triton_probe])
@pytest.mark.parametrize(("dtype", "is_compared"), [(torch.int32, True), (torch.float32, False)], ids=str)
@pytest.mark.sampled(every=3)
def test_all_forms_compile(probe, dtype, is_compared):
    first, second = (bound.score_mod for _, bound in (exact_table(dtype, dtype), approximate_table(is_compared)))
    bound = bind(lambda score, *pair: second(first(score, *pair), *pair), ())
    assert compile_rendered(probe(bound, Grid(heads=1, queries=8))).artifact.binary.startswith(b"\x7fELF")


# With each one's tolerance. That of the GPU's approximate instructions is tanh's, 2^-11.
ON_A_GPU = {
    **{str(dtype): (exact_table, (dtype, dtype), 0) for dtype in (torch.int32, torch.int64, torch.float32)},
    "narrow floats": (exact_table, (torch.bfloat16, torch.float16), 0),
    "approximate": (approximate_table, (False,), 1e-3),
    "compared": (approximate_table, (True,), 4e-6),
    "loads": (lambda: (programs.DTYPES, bind(every_load, ())), (), 0),
}


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["cuda", "triton"])
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(name, language):
    arch = targets.arch_of(*torch.cuda.get_device_capability(0))
    if language == "cuda" and arch != "sm_90a":
        pytest.skip("the CUDA text is for Hopper")
    make, arguments, tolerance = ON_A_GPU[name]
    expressions, bound = make(*arguments)
    grid = Grid(heads=len(expressions))
    found = by_gpu(cuda_probe(bound, grid) if language == "cuda" else triton_probe(bound, grid, arch), bound, grid)
    assert not (faults := differing(expressions, found, by_run(bound, grid), tolerance)), faults
