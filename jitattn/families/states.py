"""The arguments of the kernels that merge a user's states, in CUDA and in Triton alike."""

from jitattn.core.problem import Layout, Problem
from jitattn.families.strides import stride_names

STRIDES = stride_names("v", "s", "v_other", "s_other", "v_out", "s_out", rows="token")


def layout_limit(problem: Problem) -> str | None:
    layouts = vars(problem.layouts)
    for name, (shape, (*strides, last), _) in layouts.items():
        if name.startswith("v") and (0 in shape or last != 1 or any(size % 8 for size in (shape[-1], *strides))):
            return f"{name} is empty, or its heads are not aligned to 16 bytes"
    if 0 in (*layouts["v_out"].strides, *layouts["s_out"].strides):  # torch refuses to write to an expanded tensor
        return "a result is an expanded tensor"
    return None if problem.is_aligned else "an output does not start at a multiple of 16 bytes"


def _byte_strides(name: str, layout: Layout) -> tuple[int, int, int]:
    """The kernels take the states for a batch, and an LSE for an output with one channel."""
    shape, strides = ((*each, 1) if name.startswith("s") else each for each in layout[:2])
    order = (1, 0, 2, 3) if len(shape) == 4 else (0, 1, 2)
    return Layout(tuple(shape[i] for i in order), tuple(strides[i] for i in order), layout.dtype).byte_strides()


def values(problem: Problem) -> dict[str, int]:
    layouts = vars(problem.layouts)
    (tokens, heads, dim), shape = layouts["v_out"].shape, layouts["v"].shape
    found = {
        "count": shape[1] if len(shape) == 4 else 1,
        "rows": tokens * heads,
        "heads": heads,
        "vectors": dim // 8,
        "mask_stride": layouts["mask"].strides[0] if "mask" in layouts else 0,
    }
    for name, strides in STRIDES.items():
        found.update(zip(strides, _byte_strides(name, layouts[name]) if name in layouts else (0, 0, 0), strict=True))
    return found
