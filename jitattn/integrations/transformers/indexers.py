"""An indexer's choice as a mask, for layers whose heads each have their own keys."""

import torch
from torch import Tensor

from jitattn.integrations.transformers.mask import Mask


def restricted(mask: Mask | Tensor | None, indices: Tensor, keys: int) -> Tensor:
    """Some releases leave it to the attention function to hide the keys that `indices` does not name."""
    if indices.ndim not in (3, 4) or indices.is_floating_point():
        raise ValueError(
            f"indices is {indices.dtype} of shape {tuple(indices.shape)}, but must be integers of shape "
            "(batch, [heads,] queries, topk)."
        )
    lists = indices.long() if indices.ndim == 4 else indices.long()[:, None]
    lists = lists.where((lists >= 0) & (lists < keys), keys)  # unused ones go to a spare column
    chosen = lists.new_zeros(*lists.shape[:3], keys + 1, dtype=torch.bool).scatter_(3, lists, True)[..., :keys]
    if mask is None:
        return chosen
    given = mask.dense() if isinstance(mask, Mask) else mask
    return given & chosen if given.dtype == torch.bool else given.where(chosen, torch.finfo(given.dtype).min)
