"""From a sparse call's arguments to its problem, in which each token is a request with one query."""

import math

from torch import Tensor

from jitattn.core.dtypes import FP8, ITEM_BYTES
from jitattn.core.packed_keys import PACKINGS, VALUE_DIM
from jitattn.core.problem import Arguments, Call, Layout
from jitattn.core.variant import Variant
from jitattn.dispatch import describe
from jitattn.dispatch.checks import layout_fault
from jitattn.dispatch.describe import Description, Maker, contiguous, copy_of
from jitattn.dispatch.lookup import dispatch
from jitattn.dispatch.reader import Reader
from jitattn.families.index_lists import PREFIXES

_BYTES = (FP8, "uint8", "int8")
_MAX_SLOTS = 2**31 - 1


class _Checker(Reader):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._require("q", "k", "indices")
        layouts, q = self.layouts, self.layouts["q"]
        if len(q.shape) not in (3, 4) or 0 in q.shape[-2:]:
            raise self._bad_shape("q", "([batch,] tokens, heads, dim), with at least one head and one channel")
        if q.dtype not in ("bfloat16", "float16", "float32"):
            raise self._bad_dtype("q", "bfloat16, float16 or float32", "bfloat16")
        self.tokens, (self.options.heads, dim) = q.shape[:-2], q.shape[-2:]
        if not 0 < (dim_v := self.options.head_dim_v) <= dim:
            raise ValueError(f"head_dim_v is {dim_v}, but must be from 1 to q's head size, {dim}.")
        kv_dtype = FP8 if layouts["k"].dtype in _BYTES else q.dtype
        self.variant = Variant(q.dtype, kv_dtype, dim, dim_v, group_size=self.options.heads, indices=True)
        self._check_both_or_neither("extra_k", "extra_indices")
        if "extra_topk_length" in layouts:
            self._check_both_or_neither("extra_topk_length", "extra_indices")
        for prefix in PREFIXES[: 1 + ("extra_k" in layouts)]:
            self._check_cache(f"{prefix}k")
            self._check_list(f"{prefix}indices", f"{prefix}topk_length")
        self._check_sinks()
        self.out_shape = (*q.shape[:-1], dim_v)
        if "out" in layouts and layouts["out"].shape != self.out_shape:
            raise self._bad_shape("out", self.out_shape)
        if "out" in layouts and layouts["out"].dtype != q.dtype:
            raise self._bad_dtype("out", f"q's torch.{q.dtype}", q.dtype)

    def _check_cache(self, field: str) -> None:
        (shape, strides, dtype), variant, name = self.layouts[field], self.variant, self.names[field]
        if len(shape) not in (3, 4) or shape[-2] != 1 or math.prod(shape[:-2]) > _MAX_SLOTS:
            raise self._bad_shape(field, "([pages,] slots, 1, width), with fewer than 2**31 slots")
        if dtype not in (_BYTES if variant.kv_dtype == FP8 else (variant.dtype,)):
            raise TypeError(f"{name} has dtype torch.{dtype}, but every cache must have q's dtype, or else be packed.")
        if variant.kv_dtype != FP8:
            if shape[-1] != variant.head_dim:
                raise self._bad_shape(field, f"([pages,] slots, 1, {variant.head_dim}), as q has that head size")
            return
        packing = PACKINGS.get(variant.head_dim)
        if not packing or (shape[-1], variant.head_dim_v) != (packing.key_bytes, VALUE_DIM):
            served = " or ".join(f"{each.key_bytes} bytes a key for heads of {dim}" for dim, each in PACKINGS.items())
            raise NotImplementedError(
                f"{name} has {shape[-1]} bytes a key, for heads of {variant.head_dim} with values of "
                f"{variant.head_dim_v}. A packed cache must have {served}, with values of {VALUE_DIM}."
            )
        if variant.dtype != "bfloat16":
            raise self._bad_dtype("q", f"bfloat16, as {name} is packed", "bfloat16")
        if 0 not in shape and shape[-3] > 1 and strides[-3] != shape[-1]:
            raise ValueError(f"{name} has strides {strides}, but each page of a packed cache must be contiguous.")
        if packing.slot_stride != packing.key_bytes and len(shape) != 4:
            raise self._bad_shape(field, "(pages, page_size, 1, bytes), as its scales lie at the end of each page")

    def _check_list(self, indices: str, lengths: str) -> None:
        layouts, tokens = self.layouts, self.tokens
        if layouts[indices].shape[:-1] not in (tokens, (*tokens, 1)):
            raise self._bad_shape(indices, f"({', '.join(map(str, tokens))}, [1,] topk): a list for each token of q")
        if lengths in layouts and layouts[lengths].shape not in (tokens, tokens[:1]):
            raise self._bad_shape(lengths, " or ".join(map(str, dict.fromkeys((tokens, tokens[:1])))))
        for field in (indices, lengths):
            if field in layouts and layouts[field].dtype != "int32":  # type: ignore[comparison-overlap]
                raise self._bad_dtype(field, "torch.int32", "int32")


def _token_stride(layout: Layout, axes: int) -> int | None:
    """Between all the tokens of the first `axes` axes, if one stride will do."""
    moving = [(size, stride) for size, stride in zip(layout.shape[:axes], layout.strides, strict=False) if size > 1]
    if len(moving) == 2 and moving[0][1] != math.prod(moving[1]):
        return None
    return moving[-1][1] if moving else 0


def _cache(checker: _Checker, call: Call, field: str) -> Layout:
    """As (pages, slots, 1, width). Kernels know a packed page's own strides."""
    shape, strides, _ = checker.layouts[field]
    shape, strides = (1, *shape)[-4:], (0, *strides)[-4:]
    is_packed = checker.variant.kv_dtype == FP8
    layout = Layout(shape, (strides[0], 0 if is_packed else strides[1], 0, strides[3]), checker.variant.kv_dtype)
    if fault := layout_fault(call[field], layout, checker.variant):
        name, fault = checker.names[field], fault.replace(str(layout.strides), str(checker.layouts[field].strides))
        raise ValueError(f"{name} {fault}. A cache is never copied: allocate {name} with such a layout.")
    return layout


def _by_token(checker: _Checker, call: Call, field: str) -> Layout | None:
    """With one axis of tokens. None if a kernel cannot take the tensor as it is."""
    layout, count = checker.layouts[field], math.prod(checker.tokens)
    shape, strides, dtype = layout
    if field == "sinks" or field.endswith("length"):
        flat = contiguous((math.prod(shape),), dtype)
        return flat if call[field].is_contiguous() else None
    if (stride := _token_stride(layout, len(checker.tokens))) is None:
        return None
    if field.endswith("indices"):
        return Layout((count, shape[-1]), (stride, 1), dtype) if strides[-1] == 1 or shape[-1] <= 1 else None
    if layout_fault(call[field], layout, checker.variant):
        return None
    return Layout((count, 1, *shape[-2:]), (stride, 0, *strides[-2:]), dtype)


def _fresh(shape: tuple[int, ...], dtype: str, field: str, tokens: tuple[int, ...]) -> Layout:
    """What `_by_token` would give for a contiguous tensor."""
    count = math.prod(tokens)
    if field in ("q", "out"):
        return contiguous((count, 1, *shape[-2:]), dtype)
    return contiguous((count, shape[-1]) if field.endswith("indices") else (math.prod(shape),), dtype)


def describe_sparse(call: Call) -> Description:
    checker = _Checker(call)
    given, problem, variant, tokens = checker.layouts, checker.options, checker.variant, checker.tokens
    layouts: dict[str, Layout] = {}
    makers: list[tuple[str, Maker]] = []
    renamed = {}
    for field, (shape, _, dtype) in given.items():
        if field in ("k", "extra_k"):
            layouts[field] = _cache(checker, call, field)
        elif field == "out" and describe.repeats(given[field]):
            raise ValueError(f"out has strides {given[field].strides}, so its entries share memory. Use torch.empty.")
        elif layout := _by_token(checker, call, field):
            layouts[field] = layout
        else:
            layouts[field], renamed[field] = _fresh(shape, dtype, field, tokens), f"staged_{field}"
            makers.append((renamed[field], copy_of(field)))
    if "out" not in given:
        layouts["out"] = _fresh(checker.out_shape, variant.dtype, "out", tokens)
        makers.append(("out", describe.empty(contiguous(checker.out_shape, variant.dtype), checker.device)))
    problem.batch, problem.kv_heads, problem.max_seqlen_q = math.prod(tokens), 1, 1
    statistics = ("lse", "max_logits") if problem.return_max_logits else ("lse",) * problem.return_softmax_lse
    for name in statistics:
        layouts[name] = contiguous((problem.batch, problem.heads, 1), "float32")
        makers.append((name, describe.empty(contiguous(checker.out_shape[:-1], "float32"), checker.device)))

    problem.max_seqlen_k = sum(layout.shape[1] for name, layout in layouts.items() if name.endswith("indices"))
    problem.variant, problem.layouts, problem.device = variant, Arguments(**layouts), describe.device_of(checker.device)
    if problem.softmax_scale is None:
        problem.softmax_scale = variant.head_dim**-0.5
    floats = tuple([name for name, layout in given.items() if layout.dtype in ITEM_BYTES])
    if describe.needs_gradients(call, floats):
        problem.needs_gradients = True
    return Description(problem, checker.device, differentiable=floats, makers=makers, renamed={problem.op: renamed})


def dispatch_sparse(call: Call, form: str = "sparse") -> tuple[Tensor, Tensor | None, Tensor | None]:
    """As `dispatch`, and also gives the largest logits."""
    out, lse = dispatch(call, form, describe_sparse)
    return out, lse, call.get("max_logits")
