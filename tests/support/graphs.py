"""Calls in CUDA graphs and on side streams."""

from dataclasses import replace

import torch

from tests.support.call import prepare
from tests.support.check import assert_same_bits, check, verify
from tests.support.memory import whole_storage


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call.run()
    return graph, result


def refilled(call, case):
    """The call of `case`, which has the same shapes, copied into the tensors of `call`."""
    other = prepare(case, call.device)
    for name, tensor in call.tensors.items():
        assert tensor.shape == other.tensors[name].shape, name
        whole_storage(tensor).copy_(whole_storage(other.tensors[name]))
    return replace(other, arguments=call.arguments)


def verify_replay(graph, result, call, case):
    call = refilled(call, case)
    graph.replay()
    verify(call, result)


def delay(milliseconds):
    """Keeps the current stream busy for about this long, so that the host runs ahead of it."""
    torch.cuda._sleep(milliseconds * 2_000_000)


def verify_side_by_side(calls, launches, rounds=40):
    """Queues each launch many times on a stream of its own, then lets all the streams start together."""
    streams, results = [torch.cuda.Stream() for _ in calls], [[] for _ in calls]
    delay(50)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for _ in range(rounds):
        for call, launch, stream, each in zip(calls, launches, streams, results, strict=True):
            with torch.cuda.stream(stream):
                call.arguments["out"].fill_(torch.nan)
                each.append(call.rows_of(launch()))
    torch.cuda.synchronize()
    for call, each in zip(calls, results, strict=True):
        alone = check(call.case, call.device)
        for rows in each:
            assert_same_bits(call, rows, alone)
