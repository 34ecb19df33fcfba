"""Lets jitattn into continuous batching, which has no registry, and knows implementations by their names."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.generation import continuous_batching
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from jitattn.integrations.transformers import paged

# Some releases put this before the name while they batch, and make no mask for such a name.
_PREFIX = "paged|"
_RENAMES = f"{_PREFIX}sdpa" in ALL_ATTENTION_FUNCTIONS

_has_hooks: dict[str, bool] = {}  # for each of our names


def admit(name: str, function: Callable[..., Any], has_hooks: bool) -> None:
    _has_hooks[name] = has_hooks
    _patch()
    if _RENAMES:
        AttentionInterface.register(_PREFIX + name, functools.partial(_attend_renamed, name, function))


def _attend_renamed(name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if "read_index" not in keywords:
        raise ValueError(
            f"attn_implementation is {_PREFIX + name!r}, which gets no mask, but the layer has no paged cache. "
            f"Call model.set_attn_implementation({name!r})."
        )
    return function(*arguments, **keywords)


def _our_name(config: Any) -> str | None:
    name = (config._attn_implementation or "").removeprefix(_PREFIX)
    return name if name in _has_hooks else None


@functools.cache
def _patch() -> None:
    """Every other implementation goes on as before."""
    manager, cache = continuous_batching.ContinuousBatchingManager, continuous_batching.PagedAttentionCache
    _wrap(manager, "switch_to_cb_friendly_attn", _keep_implementation)
    if "kwargs" in inspect.signature(cache.update).parameters:
        _wrap(cache, "update", _update)
    if paged.READS_IN_PLACE:
        initialization = importlib.import_module(f"{continuous_batching.__name__}.initialization")
        for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
            _wrap(initialization, name, _keep_block_table)


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """The replacement takes the original first. A release that lacks the function has nothing to be kept from."""
    if original := getattr(owner, name, None):

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            return replacement(original, *arguments, **keywords)

        setattr(owner, name, functools.update_wrapper(wrapper, original, updated=()))


def _keep_implementation(original: Callable[..., None], manager: Any, model: Any, *others: Any, **more: Any) -> None:
    """transformers would change to FlashAttention where that is installed, and refuse our name where it is not."""
    if (name := _our_name(model.config)) is None:
        original(manager, model, *others, **more)
    elif _has_hooks[name]:
        raise NotImplementedError(
            f"attn_implementation={name!r} has hooks, which need each token's row, but continuous batching has no "
            "rows. Use generate, or attn_implementation='jitattn'."
        )
    elif _RENAMES and model.config._attn_implementation == name:
        model.set_attn_implementation(_PREFIX + name)
        manager._original_attn_impl = name


def _keep_block_table(original: Callable[..., None], config: Any, *others: Any, **more: Any) -> None:
    """transformers would keep it for FlashAttention alone. Its cache still turns it off for sliding layers."""
    if _our_name(config) is None:
        original(config, *others, **more)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # as the original is
def _update(
    original: Callable[..., tuple[Tensor, Tensor]],
    cache: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """transformers would copy every cached key. The layer hands `kwargs` on to its attention function."""
    if _our_name(cache.config) is None:
        return original(cache, key_states, value_states, layer_idx, kwargs)
    step = kwargs[paged.STEP] = paged.step_of_allocator(cache, key_states, value_states, layer_idx, kwargs)
    return step.key, step.value
