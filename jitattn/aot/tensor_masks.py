"""The graphs that tracing gives for SDPA's `attn_mask`. Warm-up needs them without torch."""

import math

from jitattn.hooks.ir.builder import Builder
from jitattn.hooks.ir.graph import Hooks


def hooks_for(dtype: str) -> Hooks:
    """A boolean mask hides keys, and any other is added to the scores."""
    builder = Builder()
    score, b, h, q_idx, kv_idx = map(builder.argument, ("score", "b", "h", "q_idx", "kv_idx"))
    value = builder.load("mask", dtype, (b, h, q_idx - builder.number("offset", "int32"), kv_idx))
    if dtype == "bool":
        return builder.finish(None, value)[0]
    bounded = value.apply("max", builder.number("least", "float32"))
    return builder.finish(score + value.apply("eq", -math.inf).select(value, bounded), None)[0]
