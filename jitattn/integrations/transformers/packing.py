"""Several sequences in one row of a batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    """The arguments of `flash_attn_varlen_func`, for tokens that are counted through all rows."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None


def packing_at(starts: Tensor) -> Packing | None:
    """`starts` is (batch, tokens), and true at the first token of each sequence. None if no row has a second."""
    rows, tokens = starts.shape
    offsets = torch.cat((starts.flatten(), starts.new_ones(1))).nonzero().flatten().int()
    return None if len(offsets) == rows + 1 else Packing(offsets, offsets, tokens, tokens)


def packing_by_positions(positions: Tensor | None, rows: int, tokens: int) -> Packing | None:
    """A sequence starts wherever the positions return to 0."""
    if positions is None or positions.shape not in ((1, tokens), (rows, tokens)):
        return None
    if torch.compiler.is_compiling():  # a graph cannot count the sequences
        message = "position_ids restart in a compiled model. Pass cu_seq_lens_q and cu_seq_lens_k with them."
        torch._assert_async(positions[:, 1:].all(), message)
        return None
    first = torch.arange(tokens, device=positions.device) == 0
    return packing_at(((positions == 0) | first).expand(rows, -1))


def stated_packing(keywords: dict[str, Any], device: torch.device) -> Packing | None:
    """From the keywords that transformers has for FlashAttention."""
    queries, keys = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if queries is None and keys is None:
        return None
    if queries is None or keys is None:
        raise ValueError("Only one of cu_seq_lens_q and cu_seq_lens_k is given. Pass both or neither.")
    # The bounds are optional, so one that is a tensor is not worth a wait.
    bounds = [keywords.get(name) for name in ("max_length_q", "max_length_k")]
    bounds = [None if isinstance(bound, Tensor) else bound for bound in bounds]
    return Packing(queries.to(device, torch.int32), keys.to(device, torch.int32), *bounds)
