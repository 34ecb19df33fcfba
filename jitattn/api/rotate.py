"""A server's rotary embedding, in the same launch as the write to its cache."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from jitattn.api import scatter
from jitattn.core.dtypes import FP8
from jitattn.core.options import Op
from jitattn.core.problem import Call
from jitattn.dispatch import describe
from jitattn.dispatch.lookup import run_described


class Rotation(NamedTuple):
    """The tables are ([1,] tokens, R), with an entry for each of a head's first R channels."""

    cos: Tensor
    sin: Tensor
    interleaved: bool  # pairs are the channels (2c, 2c + 1), or else (c, c + R / 2)


def rotate_and_scatter(
    rotation: Rotation,
    q: Tensor,
    q_out: Tensor,
    k: Tensor,
    k_cache: Tensor,
    v: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_out: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    """Rotates `q` into `q_out`, which may be `q`, and `k` into `k_out`. The rotated keys and `v` go to their slots.

    Results are rounded to the dtype of `q` before any quantising. An fp8 `q_out` has one descale, or one a KV head.
    """
    call: Call = {"cos": rotation.cos, "sin": rotation.sin, "interleaved": rotation.interleaved, "slots": slots}
    call |= {"q": q, "q_out": q_out, "k": k, "k_out": k_out, "k_cache": k_cache, "v": v, "v_cache": v_cache}
    call |= {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    if q.shape[0]:
        run_described(call, _describe)


def _describe(call: Call) -> describe.Description:
    written = scatter.describe_write(call | {"first_slot": 0})
    layouts = vars(written.problem.layouts)
    q, k, cos = layouts["q"], layouts["k"], layouts["cos"]
    (tokens, kv_heads, dim), channels = k.shape, cos.shape[-1]
    if len(q.shape) != 3 or (q.shape[0], q.shape[2], q.dtype) != (tokens, dim, k.dtype) or q.shape[1] % kv_heads:
        raise ValueError(f"q is {q.dtype} of {q.shape}, which does not suit k of {k.shape}.")
    for name, source, dtypes in (("q_out", q, (q.dtype, FP8)), ("k_out", k, (k.dtype,))):
        if (out := layouts.get(name)) and (out.shape != source.shape or out.dtype not in dtypes):
            raise ValueError(f"{name} is {out.dtype} of {out.shape}, but must be like {name[0]}.")
    for name in ("cos", "sin"):
        shape, _, dtype = layouts[name]
        is_table = len(shape) > 1 and shape[:-2] in ((), (1,)) and shape[-2] >= tokens and shape[-1] == channels
        if not is_table or dtype != q.dtype or channels % 2 or channels > dim:
            raise ValueError(f"{name} is {dtype} of {shape}, which does not suit q of {q.shape}.")
    scatter.check_descale("q_descale", layouts, kv_heads)
    return replace(written, problem=written.problem.replace(op=Op.ROTATE, rotary_interleaved=call["interleaved"]))
