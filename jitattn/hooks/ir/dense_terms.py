"""The graph that tracing gives for transformers' masks and biases that are tensors. Warm-up needs it without torch."""

import math

from jitattn.hooks.ir.builder import Builder, Value
from jitattn.hooks.ir.graph import Hooks


def dense_terms(*, mask: bool = False, bias: str | None = None) -> Hooks:
    """For a boolean `mask`, a `bias` of this dtype, or both. No model and no size changes it."""
    builder = Builder()
    score, b, h, q_idx, kv_idx = map(builder.argument, ("score", "b", "h", "q_idx", "kv_idx"))

    def read(name: str, dtype: str) -> Value:
        origins = name, "origins"  # each hook captures the table for itself
        row, query, key = (builder.load(origins, "int32", (b, b.like(column))) for column in range(3))
        return builder.load(name, dtype, (row, h, q_idx + query, kv_idx + key))

    biased = None
    if bias:
        added, least = read("bias", bias), builder.number("least", "float32")
        biased = score + added.apply("eq", -math.inf).select(added, added.apply("max", least))
    return builder.finish(biased, read("visible", "bool") if mask else None)[0]
