"""Loads all of a server's kernels while it starts, so that no request waits for one or finds it missing."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from jitattn import settings, store
from jitattn.api.describe import device_of
from jitattn.backends import selector
from jitattn.compiler.recipe import Recipe
from jitattn.documents import toml_tables
from jitattn.errors import NotBuiltError
from jitattn.layer import Entry, Layer
from jitattn.problem import Device
from jitattn.runtime import kernel
from jitattn.variant import DType, Variant
from jitattn.warming import command, parallel, plan

DTYPES: dict[torch.dtype, DType] = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "float8_e4m3fn",
}


def entry_for(layer: Layer, dtype: torch.dtype, kv_dtype: torch.dtype, page_sizes: Iterable[int]) -> Entry:
    return Entry(layer, (), DTYPES[dtype], DTYPES[kv_dtype], tuple(sorted(set(page_sizes))))


def kernel_refusal(
    dtype: torch.dtype, kv_dtype: torch.dtype, head_dim: int, head_dim_v: int, arch: str = "sm_90a"
) -> str | None:
    """Why `preload` would find no kernel for such a layer. Head sizes have the same limits on every GPU."""
    variant = Variant(DTYPES[dtype], DTYPES[kv_dtype], head_dim, head_dim_v)
    selection = selector.select_for_variant(variant, Device("cuda", 0, arch), None)
    return None if selection.backend in selector.COMPILED else selection.reasons[selector.COMPILED[-1]]


def preload(entries: Iterable[Entry], device: torch.device) -> None:
    """Raises one `NotBuiltError` for all the kernels that are missing where compiling is forbidden."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    target = device_of(device)
    if not target.arch or settings.current().backend == "torch":
        return
    wanted = sorted({replace(entry, arch=(target.arch,)) for entry in entries})
    recipes = plan.recipes(wanted)
    try:
        parallel.find_all(store.current(), recipes)
    except NotBuiltError as first:
        missing = [recipe.name for recipe in recipes if _is_missing(recipe)]
        raise NotBuiltError(
            f"The server lacks {len(missing)} of its {len(recipes)} kernels: {', '.join(missing)}.\n{first}\n"
            f"This warm-up file covers them all:\n{toml_tables('layer', [entry.table() for entry in wanted]).rstrip()}"
        ) from None
    for recipe in recipes:
        kernel.load(recipe, target.index, command.operands_of(recipe))


def _is_missing(recipe: Recipe) -> bool:
    try:
        store.obtain(recipe)
    except NotBuiltError:
        return True
    return False
