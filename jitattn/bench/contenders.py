"""jitattn and its peers, each called as its own users would call it, and not through jitattn's adapters."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from jitattn.api import flash
from jitattn.bench.cases import Case
from jitattn.bench.inputs import Inputs, Layout, hidden
from jitattn.bench.measuring import Call, Contender
from jitattn.core.targets import HOPPER, gpu_of
from jitattn.dispatch import describe
from jitattn.families.peers import flash_attn, flash_builds, limits
from jitattn.families.peers import flashinfer as flashinfer_adapter
from jitattn.families.peers import xformers as xformers_adapter


def taking(*features: str) -> Callable[[Contender], Contender]:
    """A contender lists what it passes on, so that it is never timed on an easier problem than the case."""

    def decorate(contender: Contender) -> Contender:
        @functools.wraps(contender)
        def within_features(case: Case, layout: Layout) -> Call | None:
            return contender(case, layout) if case.features <= set(features) else None

        return within_features

    return decorate


def _found(library: Any) -> Any:
    if isinstance(library, str):
        raise ImportError(library)
    return library


def _flash_keywords(case: Case) -> dict[str, Any]:
    return {
        "causal": case.causal,
        "window_size": (case.window, case.lookahead),
        "attention_chunk": case.chunk,
        "softcap": case.softcap,
        "softmax_scale": case.scale,
    }


def _flash_call(library: Any, case: Case, layout: Layout, keywords: dict[str, Any]) -> Call:
    keywords = keywords | {"cu_seqlens_q": layout.cu_q, "max_seqlen_q": max(case.q_lens)}
    if case.page:
        keywords |= {"cache_seqlens": layout.kv_lens, "page_table": layout.table}
        return lambda x: library.flash_attn_with_kvcache(x.q, x.k_pages, x.v_pages, qv=x.qv, **keywords)
    keywords |= {"cu_seqlens_k": layout.cu_k, "max_seqlen_k": max(case.kv_lens)}
    return lambda x: library.flash_attn_varlen_func(x.q, x.k, x.v, qv=x.qv, **keywords)


def batched(case: Case, tensor: Tensor) -> Tensor:
    return tensor.view(len(case.q_lens), -1, *tensor.shape[1:])


def jitattn(case: Case, layout: Layout) -> Call:
    keywords = _flash_keywords(case) | {"sinks": layout.sinks, "alibi_slopes": layout.slopes}
    return _flash_call(flash, case, layout, keywords | {"num_splits": case.num_splits})


@taking("window", "lookahead", "chunk", "softcap", "sinks", "fp8", "mla")
def fa3(case: Case, layout: Layout) -> Call | None:
    """An installed build. One without paging, as `fa3-fwd` is, reads paged cases from contiguous memory."""
    build = _found(flash_builds.installed())
    keywords = _flash_keywords(case) | {"num_splits": case.num_splits}
    if "PAGEDKV" in build.disabled:
        case = replace(case, page=0)
    if flash_attn.general_refusal(case.variant) or flash_attn.build_refusal(build, case.variant):
        return None
    if case.sinks:
        if not build.takes_sinks or case.dtype != torch.bfloat16:
            return None
        keywords["sinks"] = layout.sinks
    if case.page or not case.uniform or not hasattr(build.module, "flash_attn_func"):
        return _flash_call(build.module, case, layout, keywords)

    def call(x: Inputs) -> Any:
        q, k, v, qv = (None if tensor is None else batched(case, tensor) for tensor in (x.q, x.k, x.v, x.qv))
        return build.module.flash_attn_func(q, k, v, qv=qv, **keywords)

    return call


def _sdpa(case: Case, layout: Layout, backend: SDPBackend | None) -> Call | None:
    """Equal lengths and contiguous memory only. Its own causal mask starts at the first key, so others are tensors."""
    queries, keys = case.q_lens[0], case.kv_lens[0]
    is_causal = case.causal and queries > 1
    masked = bool(case.features) or (is_causal and queries != keys)
    if not case.uniform or (masked and backend is not None):
        return None
    mask = ~hidden(case, torch.arange(keys - queries, keys, device=layout.device), keys) if masked else None
    group = case.heads // case.kv_heads

    def call(x: Inputs) -> Tensor:
        q, k, v = (batched(case, tensor).transpose(1, 2) for tensor in (x.q, x.k, x.v))
        if mask is None:
            return scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=group > 1).transpose(1, 2)
        # With a mask, shared heads would send it to its slowest path. So transformers repeats them too.
        k, v = (tensor[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for tensor in (k, v))
        return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)

    return call if backend is None else sdpa_kernel(backend)(call)


@taking("window", "lookahead", "chunk")
def sdpa(case: Case, layout: Layout) -> Call | None:
    """On whichever kernel torch chooses."""
    return _sdpa(case, layout, None)


@taking()
def cudnn(case: Case, layout: Layout) -> Call | None:
    return _sdpa(case, layout, SDPBackend.CUDNN_ATTENTION)


@taking()
def sdpa_flash(case: Case, layout: Layout) -> Call | None:
    """The FlashAttention-2 that comes with torch."""
    return _sdpa(case, layout, SDPBackend.FLASH_ATTENTION) if case.dim == case.dim_v <= 256 else None


@taking("window")
def xformers(case: Case, layout: Layout) -> Call | None:
    """On whichever operator it chooses, from contiguous memory."""
    fmha = _found(xformers_adapter.library())
    if not case.dim == case.dim_v <= 256 or (case.window >= 0 and not case.causal):
        return None
    mask = fmha.attn_bias.BlockDiagonalMask.from_seqlens(case.q_lens, case.kv_lens, device=layout.cu_q.device)
    if case.window >= 0:
        mask = mask.make_local_attention_from_bottomright(case.window + 1)
    elif case.causal:
        mask = mask.make_causal_from_bottomright()

    def call(x: Inputs) -> Any:
        q = x.q.view(1, len(x.q), case.kv_heads, -1, case.dim)
        k, v = (tensor[None, :, :, None].expand(-1, -1, *q.shape[2:]) for tensor in (x.k, x.v))
        return fmha.memory_efficient_attention_forward(q, k, v, mask)

    return call


def _workspace(layout: Layout) -> Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device=layout.device)


def _flashinfer_mla(case: Case, layout: Layout, backend: str) -> Call | None:
    if not case.page or case.kv_heads != 1 or case.features != {"mla"}:
        return None
    flashinfer = _found(flashinfer_adapter.library())
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(layout), backend=backend)
    batch = layout.cu_q, layout.page_indptr, layout.pages, layout.kv_lens
    causal = case.causal and max(case.q_lens) > 1
    wrapper.plan(*batch, case.heads, case.dim_v, case.dim, case.page, causal, case.scale, case.dtype, case.dtype)
    return lambda x: wrapper.run(x.qv, x.q, x.v_pages[:, :, 0], x.k_pages[:, :, 0])


def _flashinfer(case: Case, layout: Layout, backend: str) -> Call | None:
    flashinfer = _found(flashinfer_adapter.library())
    if (case.dim, case.dim_v) not in ((64, 64), (128, 128), (192, 128), (256, 256)):
        return None
    keywords = {
        "causal": case.causal,
        "window_left": case.window,
        "logits_soft_cap": case.softcap,
        "head_dim_vo": case.dim_v,
        "q_data_type": case.dtype,
        "kv_data_type": torch.float8_e4m3fn if case.fp8 else case.dtype,
    }
    if case.page:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(layout), backend=backend)
        pages = layout.page_indptr, layout.pages, layout.last_page_len
        wrapper.plan(layout.cu_q, *pages, case.heads, case.kv_heads, case.dim, case.page, **keywords)
        return lambda x: wrapper.run(x.q16, (x.k_pages, x.v_pages))
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(layout), backend=backend)
    wrapper.plan(layout.cu_q, layout.cu_k, case.heads, case.kv_heads, case.dim, **keywords)
    return lambda x: wrapper.run(x.q16, x.k, x.v)


@taking("window", "softcap", "mla")
def flashinfer_sm90(case: Case, layout: Layout) -> Call | None:
    """Its Hopper kernels, which are for prefill and MLA. Planning is left out of its time, here and below."""
    if case.mla:
        return _flashinfer_mla(case, layout, "fa3")
    return None if case.decode else _flashinfer(case, layout, "fa3")


@taking("window", "softcap", "fp8")
def flashinfer_sm80(case: Case, layout: Layout) -> Call | None:
    """The path behind its tensor-core decode, and behind its prefill before Hopper."""
    return _flashinfer(case, layout, "fa2") if case.page or case.decode or arch_of(layout.device) != HOPPER else None


@taking("fp8")
def flashinfer_xqa(case: Case, layout: Layout) -> Call | None:
    flashinfer = _found(flashinfer_adapter.library())
    if set(case.q_lens) != {1} or case.page not in (16, 32, 64, 128) or case.dim != case.dim_v:
        return None
    rest = _workspace(layout), layout.table, layout.kv_lens, max(case.kv_lens), case.scale
    return lambda x: flashinfer.decode.xqa_batch_decode_with_kv_cache(x.q16, (x.k_pages, x.v_pages), *rest)


_PEERS = sdpa, cudnn, sdpa_flash, fa3, flashinfer_sm90, flashinfer_sm80, flashinfer_xqa, xformers
CONTENDERS: dict[str, Contender] = {contender.__name__: contender for contender in (jitattn, *_PEERS)}


def arch_of(device: str) -> str:
    return describe.device_of(torch.empty(0, device=device).device).build


def absence(name: str, arch: str) -> str | None:
    """Why the contender cannot run on this target, which is empty for a CPU."""
    if name in ("jitattn", "sdpa"):
        return None
    if (arch := gpu_of(arch)) not in limits.AMPERE_AND_LATER:
        return f"it needs an A100 or a later GPU, but this is {arch or 'not an NVIDIA GPU'}"
    if name in ("fa3", "flashinfer_sm90", "flashinfer_xqa") and arch != HOPPER:
        return f"it needs a Hopper GPU, but this is {arch}"
    finders = {
        "fa3": flash_builds.installed,
        "flashinfer": flashinfer_adapter.library,
        "xformers": xformers_adapter.library,
    }
    find = finders.get(name.partition("_")[0])
    return library if find and isinstance(library := find(), str) else None
