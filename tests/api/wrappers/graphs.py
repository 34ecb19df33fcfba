"""Capture and replay, on any device."""

import torch

from jitattn.dispatch.prepared import PreparedCall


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

    runs, run = [], PreparedCall.run

    def recording(prepared, tensors):
        run(prepared, tensors)
        runs.append((prepared._replace(makers=()), tensors))

    with monkeypatch.context() as patch:
        patch.setattr(PreparedCall, "run", recording)
        result = call()
    (only_run,) = runs
    return result[0] if isinstance(result, tuple) else result, lambda: run(*only_run)


def refill(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
