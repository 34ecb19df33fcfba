"""Capture and replay, on any device."""

import torch

from jitattn.backends import cuda as cuda_backend
from jitattn.backends import torch as torch_backend
from jitattn.backends import triton as triton_backend


def captured(call, device, monkeypatch):
    """Returns the call's result and a function that replays it.

    Without a GPU, a replay repeats the backend's runs with the very tensors and scalars they had, as a graph would.
    It leaves out torch's own operations, so only `out` is to be compared.
    """
    if device == "cuda":
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()
        return result, graph.replay

    runs = []

    def recording(prepare):
        def recorder(problem):
            runner = prepare(problem)
            return lambda *arguments: (runs.append((runner, arguments)), runner(*arguments))[1]

        return recorder

    with monkeypatch.context() as patch:
        for backend in (cuda_backend, torch_backend, triton_backend):
            patch.setattr(backend, "prepare", recording(backend.prepare))
        result = call()
    ((runner, arguments),) = runs
    return result[0] if isinstance(result, tuple) else result, lambda: runner(*arguments)


def refill(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
