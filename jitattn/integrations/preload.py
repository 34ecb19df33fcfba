"""Loads all of a server's kernels while it starts, so that no request waits for one or finds it missing."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from jitattn import store
from jitattn.aot import build_list, parallel_build
from jitattn.aot.layer import Entry, Layer
from jitattn.compiler.recipe import Recipe
from jitattn.core import settings
from jitattn.core.config_files import toml_tables
from jitattn.core.dtypes import parse_dtype
from jitattn.core.errors import NotBuiltError
from jitattn.core.targets import HOPPER
from jitattn.core.variant import Variant
from jitattn.dispatch.describe import device_of
from jitattn.families import registry
from jitattn.runtime import kernel


def entry_for(layer: Layer, dtype: torch.dtype, kv_dtype: torch.dtype, page_sizes: Iterable[int]) -> Entry:
    pages = tuple(sorted(set(page_sizes)))
    return Entry(layer, arch=(), dtype=parse_dtype(dtype), kv_dtype=parse_dtype(kv_dtype), page_size=pages)


def kernel_refusal(
    dtype: torch.dtype, kv_dtype: torch.dtype, head_dim: int, head_dim_v: int, arch: str = HOPPER
) -> str | None:
    """Why `preload` would find no kernel for such a layer. Head sizes have the same limits on every GPU."""
    variant = Variant(
        dtype=parse_dtype(dtype), kv_dtype=parse_dtype(kv_dtype), head_dim=head_dim, head_dim_v=head_dim_v
    )
    reasons = [registry.variant_refusal(backend, variant, arch) for backend in registry.COMPILED]
    return reasons[-1] if all(reasons) else None


def preload(entries: Iterable[Entry], device: torch.device) -> None:
    """Raises one `NotBuiltError` for all the kernels that are missing where compiling is forbidden."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    target = device_of(device)
    if not target.arch or settings.current().backend == "torch":
        return
    wanted = sorted({replace(entry, arch=(target.build,)) for entry in entries})
    recipes = build_list.recipes(wanted)
    try:
        parallel_build.find_all(store.current(), recipes)
    except NotBuiltError as first:
        missing = [recipe.name for recipe in recipes if _is_missing(recipe)]
        raise NotBuiltError(
            f"The server lacks {len(missing)} of its {len(recipes)} kernels: {', '.join(missing)}.\n{first}\n"
            f"This warm-up file covers them all:\n{toml_tables('layer', [entry.table() for entry in wanted]).rstrip()}"
        ) from None
    for recipe in recipes:
        kernel.load(recipe, target.index)


def _is_missing(recipe: Recipe) -> bool:
    try:
        store.obtain(recipe)
    except NotBuiltError:
        return True
    return False
