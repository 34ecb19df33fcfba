"""Asking which backend serves a call or a layer."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch

from jitattn.api import flash
from jitattn.core import settings
from jitattn.core.dtypes import DTYPES, FP8, DType, parse_dtype
from jitattn.core.log import logger
from jitattn.core.problem import Device
from jitattn.core.scalars import count
from jitattn.core.variant import Variant
from jitattn.dispatch import describe
from jitattn.dispatch.lookup import Explained, explaining
from jitattn.dispatch.selection import BACKENDS, FIRST_THAT_SERVES, Selection, forced_backend, select_for_variant
from jitattn.families.registry import Backend


class AttentionBackend:
    """The FlashAttention-style functions, bound to one backend. A call that it cannot serve raises."""

    _name: ClassVar[str]
    backend: ClassVar[Backend]
    flash_attn_varlen_func: ClassVar[Callable[..., Any]]
    flash_attn_with_kvcache: ClassVar[Callable[..., Any]]

    @classmethod
    def get_name(cls) -> str:
        return cls._name


def explain(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Selection:
    """Which backend would serve `function(*args, **kwargs)`, and why each one that is passed over would not.

    `function` is one of jitattn's attention functions. Nothing is compiled, run or written. Bad arguments raise as in
    the call itself.
    """
    token = explaining.set(True)
    try:
        function(*args, **kwargs)
    except Explained as explained:
        return explained.selection
    finally:
        explaining.reset(token)
    raise TypeError(f"function is {function!r}, but must be one of jitattn's attention functions.")


def which_attn_to_use(
    num_heads: int,
    head_size: int,
    num_kv_heads: int,
    sliding_window: int | None,
    dtype: torch.dtype | str,
    kv_cache_dtype: torch.dtype | str | None,
    block_size: int | None,
    *,
    device: torch.device | str | int | None = None,
) -> Backend:
    """The first backend that serves a causal layer over a paged cache. The head counts never affect the choice.

    `device` is by default the current GPU, or the CPU if there is none.
    """
    variant = _variant_of(head_size, sliding_window, dtype, kv_cache_dtype, block_size)
    return _backend_for(variant, describe.device_of(_resolved(device)))


def get_attn_backend(
    num_heads: int,
    head_size: int,
    num_kv_heads: int,
    sliding_window: int | None,
    dtype: torch.dtype | str,
    kv_cache_dtype: torch.dtype | str | None,
    block_size: int | None,
    is_blocksparse: bool = False,
    *,
    device: torch.device | str | int | None = None,
) -> type[AttentionBackend]:
    """The class of the backend that `which_attn_to_use` names, or with `is_blocksparse` the block-sparse one."""
    variant, place = _variant_of(head_size, sliding_window, dtype, kv_cache_dtype, block_size), _resolved(device)
    if not is_blocksparse:
        backend = _backend_for(variant, describe.device_of(place))
        return _class_of(backend, BACKENDS.index(backend), False)
    # Only these two serve every call with a block mask, so the setting counts only if it names one of them.
    if (forced := forced_backend()) in (Backend.TRITON, Backend.TORCH):
        return _class_of(forced, BACKENDS.index(forced), True)
    first = select_for_variant(replace(variant, blocks="shared"), describe.device_of(place), None).backend
    return _class_of(first, FIRST_THAT_SERVES, True)


def _variant_of(
    head_size: int, sliding_window: int | None, dtype: object, kv_cache_dtype: object, block_size: int | None
) -> Variant:
    q_dtype = _dtype_name("dtype", dtype)
    kv_dtype = q_dtype if kv_cache_dtype in (None, "auto") else _dtype_name("kv_cache_dtype", kv_cache_dtype)
    if kv_dtype not in (q_dtype, FP8):
        raise ValueError(f"kv_cache_dtype is {kv_cache_dtype!r}, but must be 'auto', 'fp8' or dtype's {q_dtype}.")
    if not count("head_size", head_size):
        raise ValueError("head_size is 0, but must be positive.")
    return Variant(
        dtype=q_dtype,
        kv_dtype=kv_dtype,
        head_dim=int(head_size),
        head_dim_v=int(head_size),
        mask="causal" if sliding_window is None else "local",
        page_size=0 if block_size is None else count("block_size", block_size),
    )


def _dtype_name(argument: str, dtype: object) -> DType:
    try:
        return parse_dtype(dtype)
    except ValueError:
        raise ValueError(f"{argument} is {dtype!r}, but must be one of {', '.join(DTYPES)}.") from None


def _resolved(given: torch.device | str | int | None) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if given is None else given)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


@settings.remembered
def _backend_for(variant: Variant, device: Device) -> Backend:
    selection = select_for_variant(variant, device, forced_backend())
    for backend, reason in selection.reasons.items():
        logger.info("%s does not get the %s backend: %s", variant.name, backend, reason)
    return selection.backend


def _sparsely(function: Callable[..., Any], *args: Any, block_mask: object = None, **kwargs: Any) -> Any:
    if block_mask is None:
        raise TypeError("block_mask is None, but this backend needs one. See jitattn.create_block_mask.")
    return function(*args, block_mask=block_mask, **kwargs)


@functools.cache
def _class_of(backend: Backend, choice: int, is_blocksparse: bool) -> type[AttentionBackend]:
    members: dict[str, object] = {"backend": backend, "_name": "BLOCKSPARSE" if is_blocksparse else backend.name}
    for function in (flash.flash_attn_varlen_func, flash.flash_attn_with_kvcache):
        bound = functools.partial(function, _backend=choice)
        members[function.__name__] = staticmethod(functools.partial(_sparsely, bound) if is_blocksparse else bound)
    name = "BlockSparse" if is_blocksparse else backend.title().replace("_", "")
    return type(f"{name}Backend", (AttentionBackend,), members)
