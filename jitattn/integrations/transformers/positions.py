"""Where each token stands in its own sequence, which is what a user's hooks are told.

A kernel counts from the first key that it is given, and numbers sequences, not rows. So its indices depend on padding,
on packing and on what a sliding cache has dropped. None of this waits for the GPU.
"""

import torch
from torch import Tensor

from jitattn.integrations.transformers.mask import Mask
from jitattn.integrations.transformers.packing import Packing, starts_by_ids
from jitattn.integrations.transformers.rules import rule_of

# The columns of `places`.
ROW, QUERY_SHIFT, KEY_SHIFT, LAST = range(4)


def places(mask: Mask | None, packing: Packing | None, query: Tensor, key: Tensor) -> Tensor:
    """For each sequence of a kernel's call: its row, what to add to q_idx and to kv_idx, and its last position."""
    rows, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    row = packing.cu_seqlens_q[:-1] // queries if packing else torch.arange(rows, device=query.device)
    table = torch.zeros(row.shape[0], 4, dtype=torch.int32, device=query.device)
    table[:, ROW], table[:, LAST] = row, torch.iinfo(torch.int32).max
    if mask is None or packing:
        return table

    first_key, real = mask.arguments.get("kv_offset", 0), mask.arguments.get("attention_mask")
    if real is not None:
        table[:, LAST] = (real[:, : first_key + keys].bool().sum(1) - 1).clamp_(min=0)
    if first_key:
        table[:, QUERY_SHIFT:LAST] = first_key if real is None else real[:, :first_key].bool().sum(1, keepdim=True)
    if mask.window[1] != 0 and mask.key_ends is not None and mask.query_ends is None:
        # The kernel puts the last query, which is padding, at the last real key.
        table[:, QUERY_SHIFT] += keys - mask.key_ends.to(table.device)
    return table


def of_tokens(
    mask: Mask | Tensor | None, packing: Packing | None, position_ids: Tensor | None, query: Tensor, key: Tensor
) -> tuple[Tensor, Tensor]:
    """The positions of the queries and of the keys, each (batch or 1, tokens)."""
    rows, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    if packing:
        cu_q, cu_k = packing.cu_seqlens_q.to(query.device), packing.cu_seqlens_k.to(query.device)
        return _packed(cu_q, cu_k.diff() - cu_q.diff(), rows, queries), _packed(cu_k, None, rows, keys)
    i, j = (torch.arange(count, device=query.device)[None] for count in (queries, keys))
    if not isinstance(mask, Mask):
        if mask is not None and position_ids is not None and position_ids.shape in ((1, keys), (rows, keys)):
            return position_ids, position_ids
        return i + (keys - queries), j

    if (ids := rule_of(mask.arguments["mask_function"]).sequence_ids) is not None:
        j = j - (j * starts_by_ids(ids.to(j.device))).cummax(1).values
        return j[:, keys - queries :], j
    i, j = i + _on(i.device, mask.arguments.get("q_offset", 0)), j + mask.arguments.get("kv_offset", 0)
    if (real := mask.arguments.get("attention_mask")) is None:
        return i, j
    counted = (real.to(i.device).bool().cumsum(1) - 1).clamp_(min=0)
    last = counted.shape[1] - 1  # a static cache has more slots
    return counted[:, i[0].clamp(max=last)], counted[:, j[0].clamp(max=last)]


def _on(device: torch.device, offset: int | Tensor) -> int | Tensor:
    return offset.to(device) if isinstance(offset, Tensor) else offset


def _packed(offsets: Tensor, shifts: Tensor | None, rows: int, tokens: int) -> Tensor:
    index = torch.arange(rows * tokens, device=offsets.device).view(rows, tokens)
    owner = torch.searchsorted(offsets[1:], index, right=True).clamp_(max=len(offsets) - 2)
    return index - (offsets[:-1] if shifts is None else offsets[:-1] - shifts)[owner]
