"""The graph that tracing gives for the custom mask of the plan/run wrappers. Warm-up needs it without torch."""

from jitattn.hooks.ir.builder import Builder
from jitattn.hooks.ir.graph import Hooks


def with_custom_mask(hooks: Hooks | None) -> Hooks:
    builder = Builder()
    score, mask = builder.include(hooks) if hooks else (None, None)
    b, q_idx, kv_idx = map(builder.argument, ("b", "q_idx", "kv_idx"))
    query = (q_idx - builder.load("shifts", "int32", (b,))).cast("int64")
    keys = builder.load("keys", "int32", (b,)).cast("int64")
    bit = builder.load("first_bits", "int64", (b,)) + query * keys + kv_idx.cast("int64")
    byte = builder.load("bits", "uint8", (bit.apply("shift_right", 3),))
    visible = (byte.apply("shift_right", bit.cast("int32") & 7) & 1).apply("eq", 1)
    return builder.finish(score, visible if mask is None else mask & visible)[0]
