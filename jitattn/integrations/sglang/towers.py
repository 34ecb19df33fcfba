"""`--mm-attention-backend jitattn`."""
# mypy: disable-error-code="import-not-found"

from typing import Any

import torch
from sglang.srt.layers.attention import vision
from torch import Tensor

from jitattn.api.flash import flash_attn_varlen_func
from jitattn.integrations import towers


class TowerAttention(torch.nn.Module):
    """For the towers that `refusals` admits. Of those, only Gemma 4's passes a mask."""

    def __init__(self, *, num_heads: int, num_kv_heads: int, head_dim: int, **_: Any) -> None:
        super().__init__()
        towers.prepare(num_heads, num_kv_heads, head_dim)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, bsz: int, seq_len: int, **call: Any) -> Any:
        """q, k and v are (bsz * seq_len, heads, dim)."""
        longest, options = seq_len, {"softmax_scale": call["softmax_scale"]}
        if step := call.get("forward_metadata"):
            offsets, longest = step.cu_seqlens, step.max_seqlen
        else:
            offsets = vision.resolve_seqlens(call["cu_seqlens"], bsz, seq_len, device=q.device)
        if (mask := call["attention_mask"]) is not None:  # it hides the padding at each image's end
            patches = mask[:, 0, 0].sum(-1, dtype=torch.int32)
            options |= {"seqused_q": patches, "seqused_k": patches, "out": q.new_zeros(q.shape)}
        offsets = offsets.to(q.device, torch.int32)
        return flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **options)


def serve() -> None:
    vision.QKV_BACKEND_IMPL["jitattn"] = TowerAttention
    vision.STRIDED_QKV_BACKENDS |= {"jitattn"}
