"""CUDA graphs and `torch.compile`."""

import gc
import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch._dynamo.utils import counters

import jitattn
from tests.support.backends import COMPILED, NATIVE, TRITON, for_cases
from tests.support.call import prepare
from tests.support.case import EACH_KIND, FP8, MIXED, PAGED, SHORT, Case, decodes
from tests.support.check import assert_same_bits, check, verify, verify_rows
from tests.support.graphs import capture, delay, refilled, verify_replay, verify_side_by_side

FIXED_SHAPES = {"capacity": 6000, "max_seqlen": "inflated"}

# Each is captured on its first lengths. Padding requests have 0 or 1 keys.
RAGGED = [
    ((1, 1),) * 4,
    ((300, 300), (1, 5000), (0, 0), (200, 70)),
    ((0, 1), (690, 2000), (3, 0), (1, 1)),
    ((0, 0),) * 4,
    ((2, 129), (1, 6000), (130, 130), (1, 17)),
]
DECODES = [decodes(1, 1, 1, 1), decodes(6000, 17, 3000, 1), decodes(300, 1, 1, 1), decodes(5999, 5000, 4097, 129)]

CALLS = [
    *(
        Case(RAGGED[0], total_q=720, **FIXED_SHAPES, **fields)
        for fields in [
            {},
            {"window": (100, 0), "sinks": "float32", "out": False},
            {"spare_q": 2, "spare_k": 1, "views": "misaligned"},
            PAGED,
            {"page_size": 16},
            PAGED | {"appended": (1, 3), "rotary_dim": 64, "batch_idx": True},
        ]
    ),
    *(
        Case(DECODES[0], packed_q=False, **FIXED_SHAPES, **fields)
        for fields in [
            {"function": "kvcache"},
            PAGED | {"appended": (1,), "rotary_dim": 128, "out": False},
            PAGED | {"kv_dtype": FP8, "descales": "expanded"},
            PAGED | {"window": (500, 0)},
            PAGED | {"function": "decode", "causal": False},
        ]
    ),
]


@for_cases(CALLS, COMPILED)
def test_a_graph_replays_with_new_lengths(backend, case):
    check(case, backend.device)
    call = prepare(case, backend.device)
    graph, result = capture(call)
    for seed, lengths in enumerate(RAGGED if case.packed_q else DECODES):
        verify_replay(graph, result, call, replace(case, lengths=lengths, seed=seed))


@for_cases([replace(case, capacity=max(keys for _, keys in case.lengths)) for case in EACH_KIND], COMPILED)
def test_each_kind_of_batch_replays_with_few_keys_or_none(backend, case):
    call = prepare(case, backend.device)
    call.run()
    graph, result = capture(call)
    for most in (0, 1, case.capacity // 9, case.capacity):
        lengths = tuple((queries, min(keys, most)) for queries, keys in case.lengths)
        verify_replay(graph, result, call, replace(case, lengths=lengths))


@for_cases([replace(MIXED, lse=False)], COMPILED)
def test_more_graphs_than_a_slab_has_counters(backend, case):
    """The 129th allocates during its capture. The last ones can take the counters of those that are gone."""
    want, call = check(case, backend.device), prepare(case, backend.device)
    graphs = [capture(call)[0] for _ in range(150)]
    del graphs[::2]
    graphs += [capture(call)[0] for _ in range(20)]
    for graph in graphs:
        call.arguments["out"].fill_(torch.nan)
        graph.replay()
        assert_same_bits(call, call.rows_of(call.arguments["out"]), want)


@pytest.mark.parametrize("in_a_graph", [False, True])
@for_cases([Case(decodes(3000, 500, 1200, 64), **PAGED)], COMPILED)
def test_many_plans_wait_in_the_queue_with_their_runs(backend, case, in_a_graph):
    call, draw = prepare(case, backend.device), random.Random(0)
    q, k, v, out, table = (call.arguments[name] for name in ("q", "k_cache", "v_cache", "out", "page_table"))
    buffers = {"use_cuda_graph": True, "paged_kv_indices_buffer": table.new_zeros(table.numel())} if in_a_graph else {}
    wrapper, table = jitattn.BatchDecodeWithPagedKVCacheWrapper(q.new_empty(0), **buffers), table.cpu()

    def plan(lengths):
        pages = [row[: -(-keys // case.page_size)] for row, keys in zip(table, lengths, strict=True)]
        starts, last = [0, *accumulate(map(len, pages))], [(keys - 1) % case.page_size + 1 for keys in lengths]
        sizes = case.heads, case.kv_heads, case.head_dim, case.page_size
        wrapper.plan(table.new_tensor(starts), torch.cat(pages), table.new_tensor(last), *sizes, q_data_type=q.dtype)

    def run():
        wrapper.run(q, (k, v), out=out)

    plan([keys for _, keys in case.lengths])
    run()
    if in_a_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
    steps = [[draw.randint(1, keys) for _, keys in case.lengths] for _ in range(100)]
    results = out.new_empty(len(steps), *out.shape)
    delay(250)
    for lengths, result in zip(steps, results, strict=True):
        plan(lengths)
        graph.replay() if in_a_graph else run()
        result.copy_(out)
    for lengths, result in zip(steps, results, strict=True):
        cut = [
            replace(each, k=each.k[:keys], v=each.v[:keys]) for each, keys in zip(call.requests, lengths, strict=True)
        ]
        verify_rows(replace(call, requests=cut), result, None)


@for_cases([Case(RAGGED[1]), Case(DECODES[1], **PAGED), Case(RAGGED[4], **PAGED)], COMPILED)
def test_two_graphs_replay_at_once_and_the_second_first(backend, case):
    """torch captures both on one stream, so any scratch or counter that belongs to a stream would be shared."""
    calls = [prepare(replace(case, seed=seed), backend.device) for seed in (0, 1)]
    calls[0].run()

    def replayer(call):
        graph, result = capture(call)

        def replay():
            graph.replay()
            return result

        return replay

    launches = [replayer(call) for call in calls]
    verify_side_by_side(calls[::-1], launches[::-1])


@for_cases([Case(RAGGED[1]), Case(DECODES[1], **PAGED)], COMPILED)
def test_a_graph_of_many_layers_outlives_other_calls(backend, case):
    check(case, backend.device)
    calls = [prepare(replace(case, seed=seed, out=False), backend.device) for seed in range(3)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call.run() for call in calls]
    check(replace(case, lengths=decodes(*range(0, 2000, 20))), backend.device)
    jitattn.configure()  # drops the remembered kernels, which the graph still needs
    gc.collect()
    torch.cuda.empty_cache()
    graph.replay()
    for call, result in zip(calls, results, strict=True):
        verify(call, result)


@for_cases([*CALLS, Case(decodes(9, 9), "dense")], COMPILED)
def test_no_call_waits_for_the_gpu(backend, case):
    call = prepare(case, backend.device)
    call.run()  # the first may set up the device
    other = prepare(replace(case, kv_heads=3), backend.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = call.run(), other.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    verify(call, results[0])
    verify(other, results[1])


@for_cases(
    [
        Case(SHORT, out=False),
        Case(((9, 20),) * 2, "dense", out=False, lse=False),
        Case(decodes(4), "kvcache", appended=(1,), packed_q=False, spare_k=4, out=False),
        Case(SHORT, appended=(2, 1), rotary_dim=64, **PAGED),
    ],
    NATIVE,
)
@pytest.mark.sampled(every=4)
def test_torch_compile_has_no_graph_break_and_equals_eager(backend, case):
    torch.compiler.reset()
    function = prepare(case, backend.device).function
    compiler = "inductor" if backend is TRITON else "aot_eager"  # Inductor takes seconds, so one backend stands for all
    compiled = torch.compile(lambda **named: function(**named), fullgraph=True, dynamic=True, backend=compiler)
    for each in (case, replace(case, lengths=tuple((queries * 3, keys + 40) for queries, keys in case.lengths * 2))):
        call = prepare(each, backend.device)
        result = compiled(**call.arguments)
        verify(call, result)
        assert_same_bits(call, call.rows_of(result), check(each, backend.device))


@for_cases([Case(SHORT, out=False), Case(SHORT, out=False, **PAGED)], NATIVE)
def test_what_inference_mode_leaves_behind_serves_outside_it(backend, case):
    with torch.inference_mode():
        inside = prepare(case, backend.device)
        verify(inside, inside.run())
    for call in (inside, prepare(case, backend.device)):
        result = call.run()
        verify(call, result)
        assert not result[0].is_inference()


@for_cases(
    [
        Case(RAGGED[0], total_q=720, out=False, **FIXED_SHAPES, **PAGED),
        Case(DECODES[0], packed_q=False, out=False, **FIXED_SHAPES, **PAGED),
    ],
    COMPILED,
)
@torch.no_grad()
def test_torch_compile_replays_its_own_graphs_with_new_lengths(backend, case):
    """Its first call runs eagerly in the graphs' pool of memory, its second is captured, and the rest are replays."""
    torch.compiler.reset()
    call, skipped = prepare(case, backend.device), counters["inductor"]["cudagraph_skips"]
    function = call.function
    compiled = torch.compile(lambda **named: function(**named), fullgraph=True, mode="reduce-overhead")
    for seed, lengths in enumerate(RAGGED if case.packed_q else DECODES):
        call = refilled(call, replace(case, lengths=lengths, seed=seed))
        torch.compiler.cudagraph_mark_step_begin()
        verify(call, compiled(**call.arguments))
    assert counters["inductor"]["cudagraph_skips"] == skipped
