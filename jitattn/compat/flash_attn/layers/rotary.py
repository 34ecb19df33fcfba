"""The rotary embedding, in plain torch."""

import torch
from torch import Tensor


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first `2 * cos.shape[-1]` channels of (batch, tokens, heads, dim), or of packed tokens."""
    positions, offsets = torch.arange(x.shape[-3], device=x.device), seqlen_offsets
    if cu_seqlens is not None:
        request = torch.searchsorted(cu_seqlens[1:-1], positions, right=True)
        positions = positions - cu_seqlens[request] + (offsets[request] if isinstance(offsets, Tensor) else offsets)
    else:
        positions = positions + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    # A position past the tables is not rotated.
    is_known, rows = (positions < len(cos))[..., None, None], positions.clamp(max=len(cos) - 1)
    cos, sin = cos[rows].unsqueeze(-2).float().where(is_known, 1), sin[rows].unsqueeze(-2).float().where(is_known, 0)
    channels, axis = 2 * cos.shape[-1], -1 if interleaved else -2
    a, b = torch.unflatten(x[..., :channels].float(), -1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack((a * cos - b * sin, a * sin + b * cos), axis).flatten(-2)
    result = x if inplace else x.clone()
    result[..., :channels] = turned
    return result


apply_rotary_emb_func = apply_rotary_emb
