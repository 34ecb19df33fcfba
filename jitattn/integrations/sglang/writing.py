"""Writes a plain cache in one launch. For fp8, SGLang's own way takes up to five, and overflows to NaN."""
# mypy: disable-error-code="import-not-found"

import functools
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, unwrap_write_loc
from torch import Tensor

from jitattn.api.scatter import scatter


def _is_plain(pool: Any) -> bool:
    return type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache


@functools.cache
def serve_writes() -> None:
    """A pool for windows, or a hybrid model's, hands each write on to a plain one."""
    own = MHATokenToKVPool.set_kv_buffer

    def set_kv_buffer(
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
        quantises = cache_k.dtype != pool.dtype == torch.float8_e4m3fn
        has_plain_call = dcp_kv_mask is None and not isinstance(k_scale, float | int)
        if not (quantises and has_plain_call and _is_plain(pool)) or torch.compiler.is_compiling():
            own(pool, layer, loc_info, cache_k, cache_v, k_scale, v_scale, layer_id_override, dcp_kv_mask)
            return
        pool._check_physical_write_loc(loc_info, "set_kv_buffer (MHA)")
        index = (layer.layer_id if layer_id_override is None else layer_id_override) - pool.start_layer
        keys, values = pool.k_buffer[index].view(pool.dtype), pool.v_buffer[index].view(pool.dtype)
        k, v = cache_k.reshape(-1, *keys.shape[1:]), cache_v.reshape(-1, *values.shape[1:])
        scatter(k, keys, v, values, unwrap_write_loc(loc_info)[0], k_scale, v_scale)

    MHATokenToKVPool.set_kv_buffer = set_kv_buffer
