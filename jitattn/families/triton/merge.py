"""The launch that merges a user's states."""

from jitattn.core.problem import Layout, Problem
from jitattn.families.triton import recipes
from jitattn.families.triton.arguments import Values, ceil_div, strided, target_of
from jitattn.runtime.launch import Launch


def layout_limit(problem: Problem) -> str | None:
    layouts = vars(problem.layouts)
    for name, (shape, (*strides, last), _) in layouts.items():
        if name.startswith("v") and (0 in shape or last != 1 or any(size % 8 for size in (shape[-1], *strides))):
            return f"{name} is empty, or its heads are not aligned to 16 bytes"
    if 0 in (*layouts["v_out"].strides, *layouts["s_out"].strides):  # torch refuses to write to an expanded tensor
        return "a result is an expanded tensor"
    return None if problem.is_aligned else "an output does not start at a multiple of 16 bytes"


def _strides(name: str, layout: Layout | None) -> Values:
    """The kernel takes the states for a batch, and an LSE for an output with one channel."""
    if layout is None:
        return strided(name, None)
    shape, strides = ((*each, 1) if name.startswith("s") else each for each in layout[:2])
    order = (1, 0, 2, 3) if len(shape) == 4 else (0, 1, 2)
    return strided(name, Layout(tuple(shape[i] for i in order), tuple(strides[i] for i in order), layout.dtype))


def launches(problem: Problem) -> tuple[Launch]:
    layouts = vars(problem.layouts)
    (tokens, heads, dim), shape = layouts["v_out"].shape, layouts["v"].shape
    arguments: dict[str, int | float] = {
        "count": shape[1] if len(shape) == 4 else 1,
        "rows": tokens * heads,
        "heads": heads,
        "vectors": dim // 8,
        "mask_stride": layouts["mask"].strides[0] if "mask" in layouts else 0,
    }
    for name in ("v", "s", "v_other", "s_other", "v_out", "s_out"):
        arguments.update(_strides(name, layouts.get(name)))
    recipe = recipes.states(problem.variant.dtype, target_of(problem.device))
    return (Launch(recipe, (ceil_div(tokens * heads, recipes.STATE_ROWS), 1, 1), arguments),)
