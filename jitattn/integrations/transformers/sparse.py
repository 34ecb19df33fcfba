"""DeepSeek V4's layers on the sparse kernels. The model hands over a mask, from which the indices follow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitattn.aot.indexed_models import has_sparse_layers
from jitattn.api.sdpa import FEW_QUERIES
from jitattn.api.sparse import sparse_attention
from jitattn.integrations.transformers.kernels import num_splits
from jitattn.integrations.transformers.rules import rule_of

_MOVES = ("contiguous", "to")


class Window(Tensor):
    """`eager`'s mask of the model's sliding window, perhaps with its compressed keys after that.

    Only the type tells it from a user's mask, which may hold a bias or show any number of keys. So writing to it,
    or taking a view of it, makes it a plain tensor.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func is torch.cat or func.__name__ in _MOVES:
            source = args[0][0] if func is torch.cat else args[0]
            return result.as_subclass(cls) if type(source) is cls and type(result) is not cls else result
        # Dynamo reads an input's sizes and attributes as it compiles, and would compile again for a changed type.
        if func.__name__ == "__setitem__" or (isinstance(result, Tensor) and func.__name__ != "__get__"):
            for each in (*args, *(kwargs or {}).values()):
                if type(each) is cls:
                    each.__class__ = Tensor  # type: ignore[assignment]
        return result


def marked(mask: Tensor, config: Any, mask_function: Callable[..., Any]) -> Tensor:
    """As a `Window`, if it is one. Code that is being traced cannot read the mask function."""
    if not has_sparse_layers(config) or torch.compiler.is_compiling():
        return mask
    rule = rule_of(mask_function)
    return mask.as_subclass(Window) if (rule.left, rule.right) == (config.sliding_window - 1, 0) else mask


def unmarked(mask: Window) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return mask.detach()


def _most_keys(module: Any, queries: int, keys: int) -> int:
    """That one query sees. The queries' own keys are not among the compressed ones."""
    by_kind = {"sliding_attention": 0, "compressed_sparse_attention": module.config.index_topk}
    compressed = min(by_kind.get(module.layer_type, keys), keys - queries)
    return min(int(module.config.sliding_window) + compressed, keys)


def attend(module: Any, query: Tensor, key: Tensor, mask: Tensor, scale: float | None, sinks: Tensor | None) -> Any:
    """Takes (batch, heads, tokens, dim). Each row of the batch is a page of the cache."""
    rows, _, keys, dim = key.shape
    biases, places = mask[:, 0].to(query.device).topk(_most_keys(module, query.shape[2], keys), sorted=False)
    first_slots = torch.arange(rows, device=query.device)[:, None, None] * keys
    indices = (places + first_slots).int().where(biases == 0, -1)
    q, kv = query.transpose(1, 2), key.transpose(1, 2)
    splits = num_splits(query.shape[2] <= FEW_QUERIES, q, kv, sinks)
    return sparse_attention(q, kv, indices, head_dim_v=dim, softmax_scale=scale, sinks=sinks, num_splits=splits)
