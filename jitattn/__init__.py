"""A JIT compiler and cache for attention kernels."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jitattn.api.block_masks import BlockMask, create_block_mask, strided_block_mask
    from jitattn.api.decode import paged_decode
    from jitattn.api.decode_gate import (
        can_use_paged_decode,
        is_available,
        load_error,
        paged_decode_enabled,
        paged_decode_refusal,
        paged_decode_required,
        prewarm_paged_decode,
    )
    from jitattn.api.flash import (
        flash_attn_func,
        flash_attn_varlen_func,
        flash_attn_with_kvcache,
        get_scheduler_metadata,
    )
    from jitattn.api.merging import merge_state, merge_state_in_place, merge_states
    from jitattn.api.planned.decode import BatchDecodeWithPagedKVCacheWrapper
    from jitattn.api.planned.latent import BatchMLAPagedAttentionWrapper
    from jitattn.api.planned.paged import BatchPrefillWithPagedKVCacheWrapper
    from jitattn.api.planned.ragged import BatchPrefillWithRaggedKVCacheWrapper
    from jitattn.api.selection import explain, get_attn_backend, which_attn_to_use
    from jitattn.backends.selector import Backend, Selection
    from jitattn.counts import stats
    from jitattn.errors import JitAttnError
    from jitattn.settings import configure
    from jitattn.warming.command import warmup

__all__ = [
    "Backend",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "BlockMask",
    "JitAttnError",
    "Selection",
    "can_use_paged_decode",
    "configure",
    "create_block_mask",
    "explain",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_attn_backend",
    "get_scheduler_metadata",
    "is_available",
    "load_error",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "paged_decode",
    "paged_decode_enabled",
    "paged_decode_refusal",
    "paged_decode_required",
    "prewarm_paged_decode",
    "stats",
    "strided_block_mask",
    "warmup",
    "which_attn_to_use",
]

# Each name is imported at its first use: the command line needs no torch, and a server no warm-up code.
_HOMES = {
    "api.block_masks": ("BlockMask", "create_block_mask", "strided_block_mask"),
    "api.decode": ("paged_decode",),
    "api.decode_gate": (
        "can_use_paged_decode",
        "is_available",
        "load_error",
        "paged_decode_enabled",
        "paged_decode_refusal",
        "paged_decode_required",
        "prewarm_paged_decode",
    ),
    "api.flash": ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata"),
    "api.merging": ("merge_state", "merge_state_in_place", "merge_states"),
    "api.planned.decode": ("BatchDecodeWithPagedKVCacheWrapper",),
    "api.planned.latent": ("BatchMLAPagedAttentionWrapper",),
    "api.planned.paged": ("BatchPrefillWithPagedKVCacheWrapper",),
    "api.planned.ragged": ("BatchPrefillWithRaggedKVCacheWrapper",),
    "api.selection": ("explain", "get_attn_backend", "which_attn_to_use"),
    "backends.selector": ("Backend", "Selection"),
    "counts": ("stats",),
    "errors": ("JitAttnError",),
    "settings": ("configure",),
    "warming.command": ("warmup",),
}

if not TYPE_CHECKING:  # or type checkers would accept any attribute

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"jitattn.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'jitattn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
