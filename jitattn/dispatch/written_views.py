"""Keeps torch.compile from writing a view at the wrong place in its buffer, as torch 2.13 does in silence.

It guards no tensor's storage offset, and yet builds offsets into its graphs. These functions run while it traces.
"""

from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses import FakeTensor

# Of two written inputs in one buffer, Inductor copies the second. Before 2.13 it reads that copy from the wrong offset.
COPIES_WRONGLY = torch.__version__ < "2.13"


def private_copy(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def to_copy(digest: int, written: list[Tensor]) -> list[Tensor]:
    """The bases that must be written through a copy of our own. They come in the order of `guard_shared_inputs`."""
    repeats = (tensor for place, tensor in enumerate(written) if digest >> place & 1)
    first = [tensor for place, tensor in enumerate(written) if not digest >> place & 1]
    return list({id(tensor): tensor for tensor in repeats if all(tensor is not other for other in first)}.values())


def uncut(view: Tensor, shares_inputs: bool) -> tuple[Tensor, list[int]]:
    """The tensor that a view was cut from, and the cut: shape, strides, and the offset from that tensor's own start.

    Torch would make the view again at the first call's offset in the buffer, or at 0 if that offset is a symbol.
    Where it merges inputs that overlap, it drops the third factor of a symbolic stride, so strides are then constants.
    """
    base = view._base
    if base is None or base.dtype != view.dtype:
        return view, []
    strides = map(int, view.stride()) if shares_inputs else view.stride()
    return base, [*view.shape, *strides, int(view.storage_offset() - base.storage_offset())]


def recut(base: Tensor, cut: list[int]) -> Tensor:
    rank = len(cut) // 2
    return base.as_strided(cut[:rank], cut[rank:-1], base.storage_offset() + cut[-1])


def guard_shared_inputs(written: list[Tensor | None]) -> Tensor:
    """Where several inputs of a graph share a written buffer, makes new offsets in it compile a new graph.

    The keys of torch's cache of graphs leave offsets out too, so the graph must hold a digest of them. It is returned
    as the last size of an empty tensor, which is how an operator can hand Dynamo a constant. Its lowest
    bits mark the tensors whose buffer an earlier one has too, for `to_copy`. It is 0 if no inputs share a buffer.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard  # Dynamo takes a second to import
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    offsets, buffers, repeats = [], set(), 0
    for place, tensor in enumerate(written):
        if len(inputs := _inputs_sharing(tensor)) > 1:
            buffer = id(next(iter(inputs)))
            repeats |= (COPIES_WRONGLY and buffer in buffers) << place
            buffers.add(buffer)
            for shared, sources in inputs.items():
                offsets.append(int(shared.storage_offset()))  # which also makes a symbol a constant
                guarded = (TensorPropertySource(source, TensorProperty.STORAGE_OFFSET) for source in sources)
                install_guard(*(each.make_guard(GuardBuilder.EQUALS_MATCH) for each in guarded))
    return torch.empty(0, hash(tuple(offsets)) % 2**48 << len(written) | repeats if offsets else 0)


def _inputs_sharing(tensor: Tensor | None) -> dict[Tensor, list[Any]]:
    """The inputs of the graph that Dynamo is tracing which lie in this tensor's buffer, and where each came from."""
    inputs: dict[Tensor, list[Any]] = {}
    if isinstance(tensor, FakeTensor) and tensor.fake_mode.shape_env and TracingContext.try_get():
        for tracked in tensor.fake_mode.shape_env.tracked_fakes or ():
            if isinstance(tracked.fake, FakeTensor) and tracked.fake.untyped_storage() is tensor.untyped_storage():
                inputs.setdefault(tracked.fake, []).append(tracked.source)
    return inputs
