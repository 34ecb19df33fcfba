"""What the adapters refuse, beyond the options that they do not name."""

from jitattn.core.dtypes import ITEM_BYTES
from jitattn.core.problem import Problem

AMPERE_AND_LATER = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_110a", "sm_120a", "sm_121a")


def of_all(problem: Problem) -> str | None:
    if problem.layouts.page_table and len(problem.layouts.page_table.shape) != 2:
        return "it takes a page table with a row for each request, not one list of pages"
    if problem.softmax_scale <= 0:  # they scale after they mask
        return f"its scale must be positive, but is {problem.softmax_scale}"
    for name in ("q", "k", "v", "qv"):
        layout = getattr(problem.layouts, name)
        if layout and any(step * ITEM_BYTES[layout.dtype] % 16 for step in layout.strides[:-1]):
            return f"{name} has strides {layout.strides}, but even an axis of size 1 must step by multiples of 16 bytes"
    return None


def of_causal_windows(problem: Problem) -> str | None:
    """For a library whose only window is the causal one."""
    if problem.window_right > 0 or (problem.window_left >= 0 and problem.window_right < 0):
        return f"its windows are causal, but this is {(problem.window_left, problem.window_right)}"
    return of_all(problem)
