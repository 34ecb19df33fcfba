"""CUDA graphs and `torch.compile`."""

import gc
from dataclasses import replace

import torch

import jitattn
from tests.support.backends import COMPILED, NATIVE, TRITON, for_cases
from tests.support.call import prepare
from tests.support.case import FP8, PAGED, SHORT, Case, decodes
from tests.support.check import assert_same_bits, check, verify
from tests.support.graphs import capture, verify_replay, verify_side_by_side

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
