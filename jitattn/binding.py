"""FlashInfer's C++ binding, for any framework that speaks DLPack. Importing it registers three tvm-ffi functions.

Each is named as below. docs/plan-run.md describes their arguments.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitattn.api.wrappers import arguments, binding_plans, caches, lengths, results
from jitattn.api.wrappers.arguments import FP8, LAYOUTS, POSITION_ENCODINGS
from jitattn.api.wrappers.custom_masks import CustomMask
from jitattn.api.wrappers.plan import NO_DESCALES, Attention, Names, Positions
from jitattn.core.scalars import count, real
from jitattn.runtime.dlpack import borrowed, device_of, on_stream
from jitattn.runtime.launcher import address, tvm_ffi

__all__: list[str] = []

_MASK_MODES = ("none", "causal", "custom", "multi-item scoring")


class _Extras(NamedTuple):
    packed_custom_mask: Any = None
    mask_indptr: Any = None
    alibi_slopes: Any = None
    logits_soft_cap: float | None = None
    sm_scale: float | None = None
    rope_rcp_scale: float = 1.0
    rope_rcp_theta: float = 1e-4


# FlashInfer fixes these when it compiles. Its usual lists differ in length, so here the length tells which is meant.
_FORMS = {
    len(form): form
    for form in (
        (),
        ("sm_scale",),
        ("logits_soft_cap", "sm_scale"),
        ("sm_scale", "rope_rcp_scale", "rope_rcp_theta"),
        _Extras._fields,
    )
}


def batch_prefill_with_kv_cache_plan(
    float_workspace_buffer: Any,
    int_workspace_buffer: Any,
    page_locked_int_workspace_buffer: Any,
    qo_indptr: Any,
    kv_indptr: Any,
    kv_len_arr: Any,
    total_num_rows: int,
    batch_size: int,
    num_qo_heads: int,
    num_kv_heads: int,
    page_size: int,
    enable_cuda_graph: bool,
    head_dim_qk: int,
    head_dim_vo: int,
    causal: bool,
    cuda_stream: Any,
) -> tuple[int, ...]:
    device, batch = device_of("int_workspace_buffer", int_workspace_buffer), count("batch_size", batch_size)
    page_size = max(count("page_size", page_size), 1)  # callers with ragged keys pass 0 or 1
    sizes = arguments.sizes_of(
        num_qo_heads=num_qo_heads, num_kv_heads=num_kv_heads, head_dim_qk=head_dim_qk, head_dim_vo=head_dim_vo,
        page_size=page_size, q_data_type=torch.float16,
    )  # fmt: skip
    with on_stream(cuda_stream, device):
        queries = lengths.spans("qo_indptr", lengths.on_host("qo_indptr", borrowed("qo_indptr", qo_indptr), batch + 1))
        storage = lengths.spans("kv_indptr", borrowed("kv_indptr", kv_indptr), batch)
        checked = lengths.with_stated_keys(queries, storage, page_size, "kv_len_arr", _key_counts(kv_len_arr))
        if (rows := count("total_num_rows", total_num_rows)) < checked.rows:
            raise ValueError(f"total_num_rows is {rows}, but qo_indptr ends at {checked.rows}.")
        return binding_plans.plan(
            device, address(int_workspace_buffer), sizes, checked, rows if enable_cuda_graph else None
        )


def batch_prefill_with_ragged_kv_cache_run(
    float_workspace_buffer: Any,
    int_workspace_buffer: Any,
    plan_info: Sequence[int],
    q: Any,
    k: Any,
    v: Any,
    qo_indptr: Any,
    kv_indptr: Any,
    q_rope_offset: Any,
    k_rope_offset: Any,
    o: Any,
    lse: Any,
    mask_mode_code: int,
    pos_encoding_mode_code: int,
    layout: int,
    window_left: int,
    *extras_and_stream: Any,
) -> None:
    record = binding_plans.find(plan_info)
    _check_sizes(record, qo_indptr=qo_indptr, kv_indptr=kv_indptr)
    if record.sizes.page_size > 1 and (record.lengths.keys > record.lengths.storage).any():
        raise ValueError(
            f"The plan is for pages of {record.sizes.page_size} tokens, but k and v are ragged. Plan with page_size 1."
        )
    k, v = borrowed("k", k), borrowed("v", v)
    if _decoded("layout", layout, LAYOUTS) == "HND":
        k, v = caches.ragged_views(k, v)
    codes = mask_mode_code, pos_encoding_mode_code, window_left
    _run(record, q, k, v, None, q_rope_offset, ("k_rope_offset", k_rope_offset), o, lse, *codes, extras_and_stream)


def batch_prefill_with_paged_kv_cache_run(
    float_workspace_buffer: Any,
    int_workspace_buffer: Any,
    plan_info: Sequence[int],
    q: Any,
    paged_kv_cache: Any,
    qo_indptr: Any,
    paged_kv_indptr: Any,
    paged_kv_indices: Any,
    paged_kv_last_page_len: Any,
    q_rope_offset: Any,
    paged_kv_rope_pos_offset: Any,
    o: Any,
    lse: Any,
    mask_mode_code: int,
    pos_encoding_mode_code: int,
    layout: int,
    window_left: int,
    *extras_and_stream: Any,
) -> None:
    record = binding_plans.find(plan_info)
    _check_sizes(
        record, qo_indptr=qo_indptr, paged_kv_indptr=paged_kv_indptr, paged_kv_last_page_len=paged_kv_last_page_len
    )
    pages = lengths.check_index_tensor("paged_kv_indices", borrowed("paged_kv_indices", paged_kv_indices))
    if len(pages) < record.batch.kv_end:
        raise ValueError(
            f"paged_kv_indices has {len(pages)} entries, but the plan's kv_indptr ends at {record.batch.kv_end}."
        )
    k, v = caches.paged_views(borrowed("paged_kv_cache", paged_kv_cache), _decoded("layout", layout, LAYOUTS) == "HND")
    k_offset = "paged_kv_rope_pos_offset", paged_kv_rope_pos_offset
    codes = mask_mode_code, pos_encoding_mode_code, window_left
    _run(record, q, k, v, pages, q_rope_offset, k_offset, o, lse, *codes, extras_and_stream)


def _run(
    record: binding_plans.Record,
    q: Any,
    k: Tensor,
    v: Tensor,
    pages: Tensor | None,
    q_offset: Any,
    k_offset: tuple[str, Any],
    o: Any,
    lse: Any,
    mask_mode_code: int,
    pos_encoding_mode_code: int,
    window_left: int,
    extras_and_stream: tuple[Any, ...],
) -> None:
    extras, memory = _extras_of(extras_and_stream), record.planner.memory
    mask_mode = _decoded("mask_mode_code", mask_mode_code, _MASK_MODES)
    if mask_mode == _MASK_MODES[3]:
        raise NotImplementedError("mask_mode_code is 3, but jitattn has no multi-item scoring. Use a custom mask.")
    encoding = _decoded("pos_encoding_mode_code", pos_encoding_mode_code, POSITION_ENCODINGS)
    positions, rope_scale, rope_theta = Positions(), None, None
    if encoding == "ROPE_LLAMA":
        positions = Positions(q_rope_offset=_optional("q_rope_offset", q_offset), k_rope_offset=_optional(*k_offset))
        rope_scale = _inverse("rope_rcp_scale", extras.rope_rcp_scale)
        rope_theta = _inverse("rope_rcp_theta", extras.rope_rcp_theta)
    elif encoding == "ALIBI" and (slopes := _optional("alibi_slopes", extras.alibi_slopes)) is not None:
        results.check_tensor("alibi_slopes", slopes, (record.sizes.heads,), torch.float32, memory.device)
        positions = Positions(alibi_slopes=slopes)
    scoring = arguments.scoring_of(
        causal=mask_mode == "causal", pos_encoding_mode=encoding, window_left=window_left,
        logits_soft_cap=extras.logits_soft_cap, sm_scale=extras.sm_scale, rope_scale=rope_scale, rope_theta=rope_theta,
    )  # fmt: skip

    q, o, lse = borrowed("q", q), borrowed("o", o), _optional("lse", lse)
    out_dtype = torch.bfloat16 if q.dtype == FP8 else q.dtype
    for name, tensor in (("q", q), ("k" if pages is None else "paged_kv_cache", k)):
        arguments.dtype_of(f"The dtype of {name}", tensor.dtype)
    page_size = 0 if pages is None else record.sizes.page_size
    sizes = record.sizes._replace(page_size=page_size, q_dtype=q.dtype, kv_dtype=k.dtype, out_dtype=out_dtype)
    results.check_result("o", o, (*q.shape[:-1], sizes.head_dim_v), out_dtype, memory.device)
    results.check_lse(lse, "log2", "NH", q)

    with on_stream(extras_and_stream[-1], memory.device):
        batch = record.batch._replace(pages=pages, mask=_mask(record, extras) if mask_mode == "custom" else None)
        names = Names() if pages is None else caches.PAGED_NAMES
        attention = Attention(sizes, batch, scoring, memory, names, positions)
        if memory.is_capturing():
            binding_plans.keep(record)
            if graph_mode := record.planner.graph_mode:
                attention.check(q, k, v, None)
                graph_mode.note_capture(q, k if pages is None else pages)
        elif memory.unused:
            memory.note_first_run()
        _, natural = attention.run(q, k, v, None, o, None, attention.scale, NO_DESCALES, lse is not None)
        if natural is not None:
            results.converted_lse(natural, lse, "log2", "NH")


def _key_counts(kv_len_arr: Any) -> Tensor:
    """In C++ this one argument is a tuple of ints, and that is what TVM passes."""
    if not isinstance(kv_len_arr, Sequence):
        return borrowed("kv_len_arr", kv_len_arr)
    counts = list(kv_len_arr)
    if wrong := {type(each).__name__ for each in counts} - {"int"}:
        raise TypeError(f"kv_len_arr holds a {wrong.pop()}, but must hold ints alone.")
    return torch.from_numpy(np.array(counts, np.int64))


def _extras_of(extras_and_stream: tuple[Any, ...]) -> _Extras:
    if (form := _FORMS.get(len(extras_and_stream) - 1)) is None:
        forms = "; ".join(", ".join((*form, "cuda_stream")) for form in _FORMS.values())
        raise TypeError(f"run got {len(extras_and_stream)} arguments after window_left, but takes one of: {forms}.")
    return _Extras(**dict(zip(form, extras_and_stream, strict=False)))


def _mask(record: binding_plans.Record, extras: _Extras) -> CustomMask:
    if extras.packed_custom_mask is None or extras.mask_indptr is None:
        raise ValueError("mask_mode_code is 2, but packed_custom_mask and mask_indptr are not both among the extras.")
    batch, device = record.batch, record.planner.memory.device
    bits = borrowed("packed_custom_mask", extras.packed_custom_mask)
    results.check_tensor("packed_custom_mask", bits, (bits.numel(),), torch.uint8, device)
    if len(bits) < record.mask_bytes:
        raise ValueError(
            f"packed_custom_mask has {len(bits)} bytes, but the plan's lengths call for {record.mask_bytes}."
        )
    offsets = lengths.check_index_tensor(
        "mask_indptr", borrowed("mask_indptr", extras.mask_indptr), len(batch.qo_indptr)
    )
    if offsets.device != device:
        raise ValueError(f"mask_indptr is on {offsets.device}, but must be on {device}.")
    return CustomMask(bits, offsets[:-1].long() * 8, batch.keys, batch.shifts, None)


def _check_sizes(record: binding_plans.Record, **tensors: Any) -> None:
    """The plan's lengths rule. These only show whether the caller means the same batch."""
    for name, given in tensors.items():
        if given is not None:
            device_of(name, given)
            shape, wanted = tuple(given.shape), (record.lengths.size + name.endswith("indptr"),)
            if shape != wanted and not (name.endswith("kv_indptr") and len(shape) == 1 and shape > wanted):
                raise ValueError(f"{name} has shape {shape}, but the plan's batch calls for {wanted}.")


def _decoded(name: str, code: object, meanings: Sequence[str]) -> str:
    if not isinstance(code, int) or not 0 <= code < len(meanings):
        choices = ", ".join(f"{number} ({meaning})" for number, meaning in enumerate(meanings))
        raise ValueError(f"{name} is {code!r}, but must be one of {choices}.")
    return meanings[code]


def _inverse(name: str, value: object) -> float:
    if (number := real(name, value)) <= 0:
        raise ValueError(f"{name} is {number}, but must be positive.")
    return 1 / number


def _optional(name: str, given: Any) -> Tensor | None:
    return None if given is None else borrowed(name, given)


tvm_ffi.register_error("NotImplementedError", NotImplementedError)  # or it would arrive as a RuntimeError
for _function in (
    batch_prefill_with_kv_cache_plan,
    batch_prefill_with_ragged_kv_cache_run,
    batch_prefill_with_paged_kv_cache_run,
):
    tvm_ffi.register_global_func(_function.__name__, _function, override=True)
