"""Backward passes, on every backend. A forced `cuda` leaves to Triton those that it has no kernel for."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.backends import COMPILED, EMULATED_CUDA, INTERPRETER, ON_GPU, OURS, for_cases, on
from tests.support.call import prepare
from tests.support.case import LONG, SHORT, Case
from tests.support.gradients import check_gradients, reference_gradients, run_backward, verify_gradients
from tests.support.graphs import refilled
from tests.support.memory import bits

FEATURES = [
    {"window": (7, 0), "sinks": "float32", "spare_q": 2, "spare_k": 3},
    {},
    {"causal": False, "group": 1},
    {"causal": False, "window": (40, 3), "alibi": "per_request", "total_q": 1000, "capacity": 400},
    {"chunk": 16, "softcap": 20.0, "lse": False},
    {"causal": False, "chunk": 100, "scale": -0.1, "max_seqlen": "one"},
    {"packed_q": False, "sinks": "bfloat16", "views": "heads_first"},
    {"packed_k": False, "alibi": "per_head", "views": "misaligned", "group": 7, "kv_heads": 1},
    {"function": "kvcache", "leftpad": (3, 0, 70)},
    {"dtype": "float16", "views": "sliced", "q_gain": 4.0},
    *({"head_dim": size, "group": 2} for size in (64, 40, 96, 256)),
    {"head_dim": 192, "head_dim_v": 128, "group": 1},
    {"head_dim": 64, "head_dim_v": 256, "group": 1},
]
VARIANTS = [
    {"score_mod": "linear", "softcap": 20.0, "alibi": "per_head"},
    {"score_mod": "relative"},
    {"score_mod": "full_bias", "mask_mod": "stripes", "causal": False, "sinks": "float32"},
    {"score_mod": "sigmoid", "softmax": False, "lse": False},
    {"score_mod": "sunk"},
    {"score_mod": "buried", "window": (100, 0), "lse": False},
    {"score_mod": "relative", "mask_mod": "documents", "softcap": 20.0, "alibi": "per_head"},
    {"mask_mod": "prefix", "causal": False},
    {"mask_mod": "documents", "blocks": "of_mask_mod", "block_size": (16, 16)},
    {"blocks": "per_head", "block_size": (16, 32), "causal": False},
    {"blocks": "per_request", "block_size": (64, 16)},
]


def cases_of(all_fields):
    """Those of one KV head are for the interpreter. A block mask has no rows for queries before the first key."""
    for lengths, sizes in ((SHORT, {"kv_heads": 1, "group": 2, "head_dim": 32}), (LONG, {})):
        for fields in all_fields:
            own = tuple((min(pair), pair[1]) for pair in lengths) if "blocks" in fields else lengths
            yield Case(own, **sizes | fields)


def only_long_on_gpus(cases):
    """Short ones have other head sizes, and each would cost a GPU run its kernels."""
    return for_cases(cases, OURS, lambda backend, case: backend.device == "cpu" or len(case.lengths) > len(SHORT))


@only_long_on_gpus([*cases_of(FEATURES), *cases_of(VARIANTS)])
@pytest.mark.sampled(every=8)
def test_gradients(backend, case):
    check_gradients(case, backend.device)


def random_case(seed):
    """Only what is a launch argument varies much, so that many mixes share few kernels."""
    rng = random.Random(seed)
    choose, longest = rng.choice, rng.choice((20, 150, 700))
    lengths = [(rng.randint(0, longest), rng.randint(0, longest)) for _ in range(rng.randint(1, 4))]
    lengths = [choose([pair, (pair[0], pair[0]), (pair[0], 0), (0, pair[1]), pair]) for pair in lengths]
    return Case(
        ((longest // 2, longest), *lengths),
        **choose([{}, {"head_dim": 64, "group": 2}, {"causal": False, "group": 1}, {"softcap": 20.0}]),
        kv_heads=choose((1, 2, 5)),
        window=choose([(-1, -1), (-1, -1), (rng.randint(0, longest), rng.randint(-1, longest))]),
        chunk=choose((0, 0, 0, rng.randint(1, longest))),
        sinks=choose(("", "float32", "bfloat16")),
        alibi=choose(("", "", "per_head", "per_request")),
        lse=choose((False, True)),
        packed_q=choose((False, True)),
        packed_k=choose((False, True)),
        spare_q=choose((0, 0, 3)),
        spare_k=choose((0, 0, 130)),
        total_q=choose((0, 4 * longest)),
        views=choose(("contiguous", "sliced", "heads_first", "spaced")),
        max_seqlen=choose(("exact", "absent", "inflated", "half")),
        seed=seed,
    )


@for_cases(map(random_case, range(48)), OURS)
@pytest.mark.sampled(every=48)
def test_random_mixes(backend, case):
    check_gradients(case, backend.device)


@for_cases(
    [
        Case(lengths, kv_heads=1, group=2, head_dim=size, sinks="float32", options=(("sm_margin", margin),))
        for lengths, size, margin in ((SHORT, 64, 0), (LONG, 64, 1000), (LONG, 128, 0), (LONG, 256, 1000))
    ],
    (INTERPRETER, EMULATED_CUDA, *COMPILED),
)
@pytest.mark.sampled(every=4)
def test_no_rounding_to_16_bits_reaches_the_gradient_of_the_sinks(backend, case):
    call = prepare(replace(case, out=False), backend.device)
    exact, plain = (reference_gradients(call, dtype)["sinks"][0] for dtype in ("float32", case.dtype))
    assert (run_backward(call)[1]["sinks"] - exact).abs().max() < (plain - exact).abs().max() / 20


@for_cases([Case(lengths, sinks="float32") for lengths in (((3, 0),), ((0, 3),), ((0, 0), (0, 0)))], OURS)
@pytest.mark.sampled(every=2)
def test_tensors_without_rows(backend, case):
    check_gradients(case, backend.device)


@for_cases(
    [
        Case(((1024, 1024),) * 3, "dense", kv_heads=8, lse=False),
        Case(((2500, 2500), (1100, 1900)), kv_heads=10, group=1, causal=False),
        Case(((4500, 4500),), "dense", kv_heads=1, mask_mod="documents", blocks="of_mask_mod", block_size=(16, 16)),
    ],
    COMPILED,
)
def test_batches_that_fill_a_gpu(backend, case):
    check_gradients(case, backend.device)


@for_cases([Case(((3000, 3000), (700, 2100)), sinks="float32"), Case(((2048, 2048),) * 2, "dense", group=1)], COMPILED)
@pytest.mark.parametrize("by_torch", [False, True])
def test_deterministic_gradients_have_the_same_bits_on_every_run(backend, case, by_torch):
    call, keywords = prepare(replace(case, out=False), backend.device), {} if by_torch else {"deterministic": True}
    torch.use_deterministic_algorithms(by_torch, warn_only=True)
    try:
        first, *others = (run_backward(call, **keywords)[1] for _ in range(10))
    finally:
        torch.use_deterministic_algorithms(False)
    verify_gradients(call, first)
    assert all(torch.equal(bits(first[name]), bits(other[name])) for other in others for name in first)


@on(*COMPILED)
def test_a_graph_of_both_passes_follows_new_lengths(backend):
    case = Case(((300, 300), (40, 500)), total_q=600, capacity=500, max_seqlen="absent", lse=False, out=False)
    call, graph = prepare(case, backend.device), torch.cuda.CUDAGraph()
    leaves, dout = [call.arguments[name].requires_grad_() for name in "qkv"], torch.randn_like(call.arguments["q"])
    with torch.cuda.graph(graph):
        captured = torch.autograd.grad(call.run(deterministic=True), leaves, dout)
    with torch.no_grad():
        refilled(call, replace(case, lengths=((20, 700), (513, 129)), seed=1))
    graph.replay()
    eager = torch.autograd.grad(call.run(deterministic=True), leaves, dout)
    assert all(map(torch.equal, captured, eager))
    assert all(each.any() for each in captured)


@on(*ON_GPU)
def test_memory_is_linear_in_the_length(backend):
    def peak(tokens):
        call = prepare(Case(((tokens, tokens),), "dense", lse=False, out=False, window=(tokens, 0)), backend.device)
        leaves = [call.arguments[name].requires_grad_() for name in "qkv"]
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        torch.autograd.grad(call.run().sum(), leaves)
        return torch.cuda.max_memory_allocated() - before

    assert peak(8192) <= 4.5 * peak(2048)
