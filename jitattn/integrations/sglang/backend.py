"""SGLang's FlashAttention backend, with its two functions replaced by jitattn's.

Under deterministic inference, the parent class passes `num_splits=1`, and SGLang runs all of MLA in its absorbed form.
"""
# mypy: disable-error-code="import-not-found, misc"

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention import flashattention_backend
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend, FlashAttentionMultiStepBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec

from jitattn.aot.layer import Layer, looks_absorbed
from jitattn.api.flash import flash_attn_varlen_func, flash_attn_with_kvcache
from jitattn.api.scatter import quantised
from jitattn.families.cuda.recipes import MAX_PREFILL_HEAD_DIM
from jitattn.integrations.preload import entry_for, preload
from jitattn.integrations.sglang import refusals
from jitattn.integrations.sglang.graphs import FillsInGraph
from jitattn.integrations.sglang.writing import serve_writes


class _StridedQueries(torch.Tensor):
    """A slice of the QKV projection, which the parent class would copy in each layer. Its views are plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def contiguous(self, *_: Any, **__: Any) -> torch.Tensor:
        return self


class _QueriesOverFp8(torch.Tensor):
    """MLA's queries, which lose too much in fp8. The parent class converts the whole cache to the dtype that they name.

    It then passes on views of them, which are plain tensors of 16 bits.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    dtype = torch.float8_e4m3fn


def _attend_unpaged(step: Any, k: torch.Tensor, v: torch.Tensor, **call: Any) -> Any:
    """TMA cannot load pages of one token, but it can load the keys that were just written to them.

    Takes the keywords of SGLang's call. One for chunks, or for a rank's part, has other lengths than the step.
    """
    if call["cache_seqlens"] is not step.cache_seqlens_int32 or call["cu_seqlens_q"] is not step.cu_seqlens_q:
        return flash_attn_with_kvcache(**call)
    for name in ("k_cache", "v_cache", "page_table", "cache_seqlens", "cu_seqlens_k_new"):
        del call[name]
    call |= {"cu_seqlens_k": call["cu_seqlens_q"], "max_seqlen_k": call["max_seqlen_q"]}
    return flash_attn_varlen_func(k=k, v=v, **call)


class JitAttnBackend(FillsInGraph):
    # SGLang 1.0 would leave heads over 256 to FlashAttention-4, and check them against its limits.
    fa3_upgrades_to_fa4 = property(lambda self: False, lambda self, value: None)

    def __init__(self, runner: Any, **draft_step: int) -> None:
        layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
        refusals.refuse(refusals.of_model(runner, layers, get_exec().deterministic.enable_deterministic_inference))
        if runner.model_config.attention_arch == AttentionArch.MLA:
            serve_mla()
        super().__init__(runner, **draft_step)
        self._call(flash_attn_with_kvcache)
        self._get_scheduler_metadata = None
        # A tree of draft tokens is verified with a second call, which takes each slot for a page.
        page_sizes = (runner.page_size, 1) if self.topk > 1 else (runner.page_size,)
        entries = (entry_for(_layer(each), runner.dtype, runner.kv_cache_dtype, page_sizes) for each in layers)
        preload(entries, torch.device(runner.device))
        # SGLang rounds twice where it still writes fp8, so equal bits need it to write all.
        self._writes_cache = self.num_splits != 1 or runner.dtype == runner.kv_cache_dtype
        if self._writes_cache:
            serve_writes(runner.dtype, runner.kv_cache_dtype)

    def _init_flash_attention_functions(self, device_capability: object) -> None:
        self._get_fa_runtime_policy = None

    def _call(self, with_kvcache: Callable[..., Any]) -> None:
        """Has the parent class call this function for what it reads from the cache."""
        if hasattr(FlashAttentionBackend, "_init_flash_attention_functions"):
            self._fa_kernels = {3: (flash_attn_varlen_func, with_kvcache)}
        else:  # 0.5 calls its module's functions
            for owner in (self, flashattention_backend):
                owner.flash_attn_varlen_func, owner.flash_attn_with_kvcache = flash_attn_varlen_func, with_kvcache

    def _ver_for(self, layer: Any, **_: bool) -> int:
        return 3

    def _sees_only_its_own_keys(self, batch: Any, k: Any) -> bool:
        """A graph could be replayed for a batch that has cached keys."""
        if batch.forward_mode != ForwardMode.EXTEND or self.use_mla or not self._writes_cache:
            return False
        if torch.compiler.is_compiling() or (k.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        return batch.encoder_lens is None and set(batch.extend_prefix_lens_cpu or ()) == {0}

    def forward_extend(
        self, q: Any, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **keywords: Any
    ) -> Any:
        attend = self._attention_for(q, k if save_kv_cache else None, v, layer, forward_batch)
        if attend is flash_attn_with_kvcache:
            return super().forward_extend(q, k, v, layer, forward_batch, save_kv_cache, **keywords)
        self._call(attend)
        try:
            return super().forward_extend(q, k, v, layer, forward_batch, save_kv_cache, **keywords)
        finally:
            self._call(flash_attn_with_kvcache)

    def _attention_for(self, q: Any, k: Any, v: Any, layer: Any, batch: Any) -> Callable[..., Any]:
        """What a prefill reads its cache with. `k` is None if the layer does not write it."""
        if k is None or not self._sees_only_its_own_keys(batch, k):
            return flash_attn_with_kvcache
        k, v = k.reshape(-1, layer.tp_k_head_num, layer.head_dim), v.reshape(-1, layer.tp_v_head_num, layer.v_head_dim)
        if k.dtype != self.kv_cache_dtype:  # fp8, whose numbers a cached prefix would have too
            k, v = quantised(k, layer.k_scale), quantised(v, layer.v_scale)
        return functools.partial(_attend_unpaged, self.forward_metadata, k, v)

    def prepare_paged_mha_query(self, q: Any, q_rope: Any, k_rope: Any, layer: Any, **more: Any) -> Any:
        """Also gives the descales. SGLang writes MLA's fp8 cache with no scale."""
        has_fp8_cache, descales = self.kv_cache_dtype == torch.float8_e4m3fn, (None, None)
        if self.use_mla:
            is_absorbed = looks_absorbed(layer.head_dim, layer.v_head_dim)
            return q.as_subclass(_QueriesOverFp8) if has_fp8_cache and is_absorbed else q, q_rope, k_rope, *descales
        if has_fp8_cache and layer.k_scale is not None:
            shape = more["logical_batch_size"], more["kv_head_num"]
            descales = layer.k_scale.expand(shape), layer.v_scale.expand(shape)
        # A decode gains less by fp8 queries than their cast costs. It takes them only to have a prefill's bits.
        if has_fp8_cache and layer.head_dim <= MAX_PREFILL_HEAD_DIM and (more["is_prefill"] or self.num_splits == 1):
            q = quantised(q.reshape(-1, layer.tp_q_head_num, layer.head_dim)) if q.dtype != self.kv_cache_dtype else q
        if not (q.is_contiguous() or torch.compiler.is_compiling()):  # a subclass would break the graph
            q = q.reshape(-1, layer.tp_q_head_num, layer.head_dim).as_subclass(_StridedQueries)
        return q, q_rope, k_rope, *descales


class DraftSteps(FlashAttentionMultiStepBackend):
    def __init__(self, runner: Any, topk: int, steps: int) -> None:
        super().__init__(runner, topk, 1)  # with one step, it makes no backend of its own
        self.speculative_num_steps = steps
        shared = {"topk": topk, "speculative_num_steps": steps}
        self.attn_backends += [JitAttnBackend(runner, speculative_step_id=i, **shared) for i in range(steps - 1)]


@functools.cache
def serve_drafts(names: tuple[str, ...]) -> None:
    """EAGLE takes its backends from tables that registering a name does not extend. They all pass one method.

    Drafting a tree is untested on jitattn, and stays with SGLang.
    """
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    create = DraftBackendFactory._create_backend

    def with_ours(factory: Any, role: str, table: dict[str, Any], error: str, stamps_children: bool = False) -> Any:
        def make() -> tuple[str, Any]:
            runner, steps = factory.draft_model_runner, factory.speculative_num_steps
            return "jitattn", DraftSteps(runner, factory.topk, steps) if stamps_children else JitAttnBackend(runner)

        ours = dict.fromkeys(names, make) if factory.topk == 1 else {}
        return create(factory, role, table | ours, error, stamps_children)

    DraftBackendFactory._create_backend = with_ours


@functools.cache
def serve_mla() -> None:
    """The model chooses each batch's form of MLA by the backend's name. An unknown name would get Triton's forms."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as forms
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

    forms.AttentionBackendRegistry.register("jitattn", forms.handle_attention_fa3)
    FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append("jitattn")


def _layer(layer: Any) -> Layer:
    causal = layer.attn_type == AttentionType.DECODER and not layer.is_cross_attention
    left = layer.sliding_window_size  # already without the query's own token
    window = (-1, -1) if left < 0 else (left, 0 if causal else left)
    heads = {"heads": layer.tp_q_head_num, "kv_heads": layer.tp_k_head_num}
    dims = {"head_dim": layer.head_dim, "head_dim_v": layer.v_head_dim}
    options: dict[str, Any] = {
        "softcap": layer.logit_cap or 0.0,
        "qv": looks_absorbed(layer.head_dim, layer.v_head_dim),
    }
    return Layer(**heads, **dims, causal=causal, window=window, **options)
