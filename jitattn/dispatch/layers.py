"""What no size changes, which is worked out once for all the calls of a layer.

Calls are of one layer if they have the same options, but for the values of `MOVING`, and tensors that agree in:

- class, device, dtype and rank, which sizes are 0 or 1, and whether the last stride is 1;
- from three axes on, the last two sizes, and the address and each stride modulo 16;
- the page size.

Nothing else may decide what a `Layer` holds.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from jitattn.core import options, settings
from jitattn.core.dtypes import ITEM_BYTES, DType
from jitattn.core.options import INDEXES, MOVING, OFFSETS, OPTIONS, PER_REQUEST, ROWS, SPECIALISING, TOKENS, Op
from jitattn.core.problem import Call, Layout
from jitattn.core.variant import Mask, Variant, mask_for
from jitattn.dispatch.checks import Checker, layout_fault
from jitattn.dispatch.selection import Selections
from jitattn.dispatch.spellings import PLAIN, PLANNED
from jitattn.runtime.launcher import ODD_TYPE, outline

MOST_LAYERS = 512
_MOST_MEMOS = 8  # of a layer. The strides of a dense call change with its lengths, and seldom come again.

# With only_qv, q is zero and k is a slice of v. At this head size that is MLA's own variant, so it needs no new kernel.
_ONLY_QV_HEAD_DIM = 64

_TOKENS = frozenset(options.names_of(TOKENS)) - {"out"}
_UNIT_STRIDE = frozenset(options.names_of(OFFSETS, PER_REQUEST, INDEXES, ROWS))
_SPECIALISING = frozenset(each.name for each in SPECIALISING)
_strides_of = operator.itemgetter(Layout._fields.index("strides"))


@dataclass(slots=True, eq=False)
class Layer:
    checker: Checker  # of its first call, and never changed. Its options have the variant and the scale.
    floats: tuple[str, ...]  # its floating tensors
    copied: tuple[str, ...]  # the inputs that a kernel cannot take as they are
    stages_out: bool  # likewise for the caller's `out`
    adapters: Sequence[Callable[..., None]] = ()  # that `describe` runs for each call
    renamed: dict[Op, dict[str, str]] = field(default_factory=dict)  # as in its descriptions
    selections: Selections = field(default_factory=Selections)
    operands: dict[Hashable, Any] = field(default_factory=dict)  # what `prepare` keeps for each list of tensors
    _memos: dict[Hashable, dict[Any, Any]] = field(default_factory=dict)

    def memo_for(self, layouts: dict[str, Layout], op: Op = Op.FORWARD) -> dict[Any, Any]:
        """For its problems with the strides of these."""
        if (memo := self._memos.get(key := (op, *map(_strides_of, layouts.values())))) is None:
            if len(self._memos) >= _MOST_MEMOS:
                self._memos.clear()
            memo = self._memos[key] = {}
        return memo


_layers: dict[Hashable, Layer] = {}
settings.on_change(_layers.clear)
_numbers = itertools.count()


def check(call: Call, complete: Callable[[Layer], None]) -> tuple[Layer, Checker]:
    """Gives the call's layer, and a checker that the caller may change. A layer's first call gets all the checks.

    A new layer goes through `complete` before another thread can find it.
    """
    form, unread = _form_of(tuple(call))
    values = (call | {"hooks": None} if "hooks" in call else call).values()  # `bind_into` has spelled them out
    try:
        page_size = call.get("page_table") is not None and call["v"].shape[1]
        key = outline(unread, *values), form, page_size
    except (*ODD_TYPE, LookupError):
        key = None
    if (layer := _layers.get(key)) and (checker := layer.checker.resized(call)):
        checker.check(sizes_only=True)
        return layer, checker
    complete(layer := _new_layer(call))
    if len(_layers) >= MOST_LAYERS:
        _layers.clear()
    if key is not None:
        _layers[key] = layer
    return layer, cast("Checker", layer.checker.resized(call))


@functools.lru_cache(maxsize=1024)
def _form_of(names: tuple[str, ...]) -> tuple[int, int]:
    """A number that no other names get, and a bit for the place of each of `MOVING` and of what hooks capture."""
    unread = (place for place, name in enumerate(names[:63]) if name in MOVING or name not in OPTIONS)
    return next(_numbers), sum(1 << place for place in unread)


def _new_layer(call: Call) -> Layer:
    checker = Checker(call)
    checker.check()
    layouts, problem = checker.layouts, checker.options
    if problem.causal:
        problem.window_right = 0
    variant = problem.variant = _variant_of(checker)
    if problem.softmax_scale is None:
        channels = (0 if problem.only_qv else variant.head_dim) + (variant.head_dim_v if variant.qv else 0)
        problem.softmax_scale = channels**-0.5
    for name in ("layouts", "memo", "max_seqlen_q", "max_seqlen_k"):  # so that no call has to grow its copy
        vars(problem).setdefault(name, None)
    return Layer(
        checker,
        floats=tuple([name for name, layout in layouts.items() if layout.dtype in ITEM_BYTES]),
        copied=tuple([name for name in layouts if _needs_copy(checker, call, name)]),
        stages_out="out" in layouts and layout_fault(call["out"], layouts["out"], variant) is not None,
    )


def _variant_of(checker: Checker) -> Variant:
    layouts, problem = checker.layouts, checker.options
    q, v = layouts[checker.q], layouts["v"]
    head_dim = min(_ONLY_QV_HEAD_DIM, v.shape[-1]) if problem.only_qv else q.shape[-1]
    group_size, page_size = problem.heads // problem.kv_heads, v.shape[1] if "page_table" in layouts else 0
    mask = mask_for(problem.window_left, problem.window_right, problem.attention_chunk)
    in_use = _SPECIALISING.intersection((*layouts, *vars(problem)))
    return _variant(q.dtype, v.dtype, head_dim, v.shape[-1], group_size, mask, page_size, in_use)


@functools.cache
def _variant(
    dtype: DType, kv_dtype: DType, dim: int, dim_v: int, group: int, mask: Mask, page_size: int, in_use: frozenset[str]
) -> Variant:
    switches: dict[str, Any] = {name: not OPTIONS[name].default for name in in_use}
    return Variant(dtype, kv_dtype, dim, dim_v, group_size=group, mask=mask, page_size=page_size, **switches)


def _needs_copy(checker: Checker, call: Call, field: str) -> bool:
    """A cache raises instead."""
    layout, problem = checker.layouts[field], checker.options
    if field not in _TOKENS:
        return field in _UNIT_STRIDE and layout.strides[-1] != 1 and layout.shape[-1] > 1
    fault = layout_fault(call[field], layout, problem.variant)
    if fault and field in ("k", "v") and (problem.entry not in (PLAIN, PLANNED) or "page_table" in checker.layouts):
        name = checker.names[field]
        raise ValueError(f"{name} {fault}. A cache is never copied: allocate {name} with such a layout.")
    return fault is not None
