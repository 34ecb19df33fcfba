"""Writes SGLang's plain caches in one launch, during which attention starts.

For fp8, SGLang's own way takes up to five launches, and overflows to NaN.
"""
# mypy: disable-error-code="import-not-found"

import functools
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool, unwrap_write_loc
from torch import Tensor

from jitattn.api.scatter import scatter

_FIRST_SLOT = 1  # the padding of a graph goes to slot 0, which must stay finite
_served: set[tuple[torch.dtype, torch.dtype]] = set()  # a draft on another backend may have other dtypes


def _is_served(pool: Any, kind: Any, k: Tensor) -> bool:
    """Under `torch.compile`, SGLang has a way to keep Inductor from copying the cache."""
    return type(pool) is kind and (k.dtype, pool.dtype) in _served and not torch.compiler.is_compiling()


def _write_heads(
    own: Any,
    pool: Any,
    layer: Any,
    loc_info: Any,
    cache_k: Tensor,
    cache_v: Tensor,
    k_scale: Any = None,
    v_scale: Any = None,
    layer_id_override: int | None = None,
    dcp_kv_mask: Tensor | None = None,
) -> None:
    is_plain = pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache and dcp_kv_mask is None
    if not (is_plain and _is_served(pool, MHATokenToKVPool, cache_k)) or isinstance(k_scale, float | int):
        own(pool, layer, loc_info, cache_k, cache_v, k_scale, v_scale, layer_id_override, dcp_kv_mask)
        return
    pool._check_physical_write_loc(loc_info, "set_kv_buffer (MHA)")
    index = (layer.layer_id if layer_id_override is None else layer_id_override) - pool.start_layer
    keys, values = pool.k_buffer[index].view(pool.dtype), pool.v_buffer[index].view(pool.dtype)
    k, v = cache_k.reshape(-1, *keys.shape[1:]), cache_v.reshape(-1, *values.shape[1:])
    k_scale, v_scale = (k_scale, v_scale) if pool.dtype == torch.float8_e4m3fn else (None, None)
    scatter(k, keys, v, values, unwrap_write_loc(loc_info)[0], k_scale, v_scale, _FIRST_SLOT)


def _write_latent(own: Any, pool: Any, cache: Tensor, slots: Tensor, latent: Tensor, rope: Tensor | None) -> None:
    is_plain = not pool.use_dsa and pool._write_loc_dcp_span == 1 and _is_served(pool, MLATokenToKVPool, latent)
    if not is_plain or rope is None or not rope.numel():
        own(pool, cache, slots, latent, rope)
        return
    latent, rope = (each.reshape(-1, 1, each.shape[-1]) for each in (latent, rope))
    cache, rank = cache.view(pool.dtype), latent.shape[-1]
    scatter(latent, cache[..., :rank], rope, cache[..., rank:], slots, first_slot=_FIRST_SLOT)


def serve_writes(dtype: torch.dtype, cache_dtype: torch.dtype) -> None:
    """For dtypes whose kernel is loaded. A pool for windows, or a hybrid model's, hands its writes on to plain ones."""
    _served.add((dtype, cache_dtype))
    _patch_pools()


@functools.cache
def _patch_pools() -> None:
    heads, latent = MHATokenToKVPool.set_kv_buffer, MLATokenToKVPool._write_mla_kv_buffer
    MHATokenToKVPool.set_kv_buffer = lambda *call, **keywords: _write_heads(heads, *call, **keywords)
    MLATokenToKVPool._write_mla_kv_buffer = lambda *call: _write_latent(latent, *call)
