"""In place of `flashinfer.page`."""

from torch import Tensor

from jitattn.api.wrappers.appending import append, get_batch_indices_positions, get_seq_lens
from jitattn.api.wrappers.arguments import LAYOUTS, one_of
from jitattn.api.wrappers.caches import PagedCache, paged_views

__all__ = ["append_paged_kv_cache", "append_paged_mla_kv_cache", "get_batch_indices_positions", "get_seq_lens"]


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    k, v = paged_views(paged_kv_cache, one_of("kv_layout", kv_layout, LAYOUTS) == "HND")
    append(batch_indices, positions, kv_indices, kv_indptr, append_key=(append_key, k), append_value=(append_value, v))


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    parts = {"append_ckv": (append_ckv, ckv_cache), "append_kpe": (append_kpe, kpe_cache)}
    append(batch_indices, positions, kv_indices, kv_indptr, **parts)
