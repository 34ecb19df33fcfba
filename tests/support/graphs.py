"""Capturing a call in a CUDA graph, and replaying it on other contents."""

from dataclasses import replace

import torch

from tests.support.call import prepare
from tests.support.check import verify
from tests.support.memory import whole_storage


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call.run()
    return graph, result


def refilled(call, case):
    """The call of `case`, which has the same shapes, copied into the tensors of `call`."""
    other = prepare(case, next(iter(call.tensors.values())).device)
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
