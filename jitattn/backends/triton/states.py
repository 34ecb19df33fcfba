"""Binds the launch that merges a user's states."""

from collections.abc import Callable

from jitattn import settings
from jitattn.backends.triton import catalog
from jitattn.backends.triton.launching import Arguments, Loaded, ceil_div, load, strided, target_of
from jitattn.problem import Device, Layout, StateOperands
from jitattn.variant import DType


@settings.remembered
def _kernel(dtype: DType, device: Device) -> Loaded:
    return load(catalog.states(dtype, target_of(device)), device, StateOperands._fields)


def _strides(name: str, layout: Layout | None) -> Arguments:
    """The kernel takes the states for a batch, and an LSE for an output with one channel."""
    if layout is None:
        return strided(name, None)
    shape, strides = ((*each, 1) if name.startswith("s") else each for each in layout[:2])
    order = (1, 0, 2, 3) if len(shape) == 4 else (0, 1, 2)
    return strided(name, Layout(tuple(shape[i] for i in order), tuple(strides[i] for i in order), layout.dtype))


def prepare(layouts: "StateOperands[Layout]", dtype: DType, device: Device) -> Callable[..., None]:
    """Outputs must be aligned like those of attention, and not empty. The launch takes the tensors of `layouts`."""
    tokens, heads, dim = layouts.v_out.shape
    arguments: dict[str, int | float] = {
        "count": layouts.v.shape[1] if len(layouts.v.shape) == 4 else 1,
        "rows": tokens * heads,
        "heads": heads,
        "octets": dim // 8,
        "mask_stride": layouts.mask.strides[0] if layouts.mask else 0,
    }
    for name, layout in zip(StateOperands._fields[:-1], layouts, strict=False):
        arguments.update(_strides(name, layout))
    return _kernel(dtype, device).bind((ceil_div(tokens * heads, catalog.STATE_ROWS), 1, 1), arguments)
