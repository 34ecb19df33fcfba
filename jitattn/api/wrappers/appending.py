"""Writes new tokens to pages that are listed as a plan's are. Nothing here waits for the GPU."""

import torch
from torch import Tensor

from jitattn.api.wrappers.arguments import FP8
from jitattn.api.wrappers.lengths import check_index_tensor
from jitattn.api.wrappers.results import check_tensor


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    full_pages = kv_indptr.diff().sub_(1).relu_()
    return kv_last_page_len.add(full_pages, alpha=page_size)


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each new token's request, and its place there. `seq_lens` counts the new ones. Spare tokens get -1 and 0."""
    ends, device = check_index_tensor("append_indptr", append_indptr)[1:].contiguous(), append_indptr.device
    token = torch.arange(nnz, device=device)
    request = torch.searchsorted(ends, token, right=True)
    shifts = torch.constant_pad_nd(check_index_tensor("seq_lens", seq_lens[: len(ends)], len(ends)) - ends, (0, 1))
    is_spare = request == len(ends)
    return (
        _stored("batch_indices", request.masked_fill(is_spare, -1), batch_indices),
        _stored("positions", (token + shifts[request]).masked_fill_(is_spare, 0), positions),
    )


def _stored(name: str, values: Tensor, target: Tensor | None) -> Tensor:
    if target is None:
        return values.int()
    check_tensor(name, target, tuple(values.shape), torch.int32, values.device)
    return target.copy_(values)


def append(
    batch_indices: Tensor, positions: Tensor, kv_indices: Tensor, kv_indptr: Tensor, **parts: tuple[Tensor, Tensor]
) -> None:
    """Each of the `parts` is new tokens, under their name, and a cache of (pages, page_size, ...)."""
    tokens = len(check_index_tensor("batch_indices", batch_indices))
    check_index_tensor("positions", positions, tokens)
    for name, (new, cache) in parts.items():
        check_tensor(name, new[:tokens], (tokens, *cache.shape[2:]), cache.dtype, cache.device)
    page_size = cache.shape[1]
    slots = kv_indices[kv_indptr[batch_indices] + positions // page_size], positions % page_size
    for new, cache in parts.values():
        if cache.dtype == FP8:  # torch cannot index it on every device
            new, cache = new.view(torch.uint8), cache.view(torch.uint8)
        cache[slots] = new[:tokens]
