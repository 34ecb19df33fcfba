"""The contenders of `jitattn bench`, and those that only these benchmarks have."""

import importlib
import inspect
from typing import Any

import torch
from torch import Tensor

from jitattn.bench import contenders
from jitattn.bench.cases import Case
from jitattn.bench.contenders import batched, taking
from jitattn.bench.inputs import Inputs, Layout
from jitattn.bench.measuring import Call
from jitattn.core.targets import HOPPER, gpu_of

_PACKAGES = {
    "fa4": "flash_attn.cute",
    "fa4_unpaged": "flash_attn.cute",
    "flashmla": "flash_mla",
    "ffpa": "ffpa_attn.cute",
}


@taking("window")
def fa2(case: Case, layout: Layout) -> Call | None:
    """The FlashAttention-2 in torch, from contiguous memory. Below SDPA it also takes ragged batches and windows."""
    if not case.dim == case.dim_v <= 256:
        return None
    # Any window, even a causal one, would keep a decode from packing its query heads.
    window = {"window_size_left": case.window, "window_size_right": case.window_size[1]} if case.window >= 0 else {}
    offsets = (None, None) if case.uniform else (layout.cu_q, layout.cu_k)

    def call(x: Inputs) -> Any:
        q, k, v = (batched(case, tensor) if case.uniform else tensor for tensor in (x.q, x.k, x.v))
        longest = max(case.q_lens), max(case.kv_lens)
        return torch.ops.aten._flash_attention_forward(q, k, v, *offsets, *longest, 0.0, case.causal, False, **window)[
            0
        ]

    return call


def _fa4(case: Case, layout: Layout, paged: bool) -> Call | None:
    if max(case.dim, case.dim_v) > 256:
        return None
    attend = importlib.import_module("flash_attn.cute").flash_attn_varlen_func
    keywords: dict[str, Any] = {"causal": case.causal, "softcap": case.softcap, "softmax_scale": case.scale}
    if case.window >= 0:
        keywords["window_size"] = case.window, 0 if case.causal else None
    if not case.uniform:
        keywords |= {"cu_seqlens_q": layout.cu_q, "max_seqlen_q": max(case.q_lens), "max_seqlen_k": max(case.kv_lens)}
    if paged:
        keywords |= {"page_table": layout.table, "seqused_k": layout.kv_lens}
    elif not case.uniform:
        keywords["cu_seqlens_k"] = layout.cu_k

    def shaped(tensor: Tensor) -> Tensor:
        return batched(case, tensor) if case.uniform else tensor

    if paged:
        return lambda x: attend(shaped(x.q), x.k_pages, x.v_pages, **keywords)[0]
    return lambda x: attend(shaped(x.q), shaped(x.k), shaped(x.v), **keywords)[0]


@taking("window", "softcap")
def fa4(case: Case, layout: Layout) -> Call | None:
    return _fa4(case, layout, paged=bool(case.page))


@taking("window", "softcap")
def fa4_unpaged(case: Case, layout: Layout) -> Call | None:
    """Paged cases from contiguous memory, which it can load by TMA."""
    return _fa4(case, layout, paged=False) if case.page else None


@taking("mla", "fp8")
def flashmla(case: Case, layout: Layout) -> Call | None:
    """It schedules the batch in its first call, which is not timed. Only SGLang's build has dense fp8."""
    if (case.mla, case.dim, case.dim_v, case.page) != (True, 64, 512, 64) or len(set(case.q_lens)) > 1:
        return None
    library = importlib.import_module("flash_mla")
    keywords: dict[str, Any] = {"softmax_scale": case.scale, "causal": case.causal and case.q_lens[0] > 1}
    if "use_legacy" in inspect.signature(library.flash_mla_with_kvcache).parameters:
        keywords["use_legacy"] = True  # where that build keeps the Hopper kernels
    sizes = layout.kv_lens, case.q_lens[0] * case.heads // case.kv_heads, case.kv_heads
    schedule, num_splits = library.get_mla_metadata(*sizes)
    if case.fp8:
        if "use_legacy" not in keywords:
            return None
        metadata = library.get_mla_decoding_metadata(*sizes, is_fp8_kvcache=True, use_legacy=True)
        schedule.tile_scheduler_metadata, schedule.num_splits = metadata
        unit = torch.ones(1, device=layout.device)
        keywords |= {"is_fp8_kvcache": True, "descale_q": unit, "descale_k": unit}
    rest = layout.table, layout.kv_lens, case.dim_v, schedule, num_splits
    return lambda x: library.flash_mla_with_kvcache(batched(case, x.q_joined), x.kv_pages, *rest, **keywords)[0]


@taking()
def ffpa(case: Case, layout: Layout) -> Call | None:
    """Its Hopper kernel for heads of 512, from contiguous memory. Its public function would transpose and copy."""
    is_causal = case.causal and case.q_lens[0] > 1
    if not case.dim == case.dim_v == 512 or not case.uniform or (is_causal and case.q_lens != case.kv_lens):
        return None
    attend = importlib.import_module("ffpa_attn.cute")._ffpa_attn_forward_sm90
    return lambda x: attend(*(batched(case, tensor) for tensor in (x.q, x.k, x.v)), causal=is_causal)[0]


CONTENDERS = contenders.CONTENDERS | {peer.__name__: peer for peer in (fa2, fa4, fa4_unpaged, flashmla, ffpa)}


def absence(name: str, arch: str) -> str | None:
    """Why the contender cannot run on this target, which is empty for a CPU."""
    if (reason := contenders.absence(name, arch)) or name not in _PACKAGES:
        return reason
    if name in ("flashmla", "ffpa") and gpu_of(arch) != HOPPER:
        return f"it needs a Hopper GPU, but this is {arch}"
    try:
        importlib.import_module(_PACKAGES[name])
    except Exception as error:  # a build for another torch fails in many ways
        return f"{_PACKAGES[name]} cannot be imported ({error})"
    return None
