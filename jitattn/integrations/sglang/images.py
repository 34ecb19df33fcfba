"""The backend for Gemma 3 and 4 with images. SGLang makes their two-way masks only for backends of its own."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitattn.integrations import spans
from jitattn.integrations.sglang import gemma
from jitattn.integrations.sglang.backend import JitAttnBackend


class ImageBackend(JitAttnBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._only_windowed = gemma.two_way_layers(runner.model_config) == "windowed"
        runner.model.prepare_attn_masks = lambda *_, **__: None  # Gemma 4's would warn that images stay causal

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """The model drops the batch's images before its first layer."""
        super().init_forward_metadata(forward_batch)
        if forward_batch.forward_mode.is_extend_without_speculative() and forward_batch.contains_mm_inputs():
            self.forward_metadata.jitattn_pieces = _pieces(forward_batch, self.forward_metadata.cache_seqlens_int32)

    def _attention_for(self, q: Any, k: Any, v: Any, layer: Any, batch: Any) -> Callable[..., Any]:
        pieces = getattr(self.forward_metadata, "jitattn_pieces", None)
        if pieces is None or (self._only_windowed and layer.sliding_window_size < 0):
            return super()._attention_for(q, k, v, layer, batch)
        return functools.partial(_attend, pieces, q.dtype)


def _pieces(batch: Any, lengths: Tensor) -> spans.Pieces | None:
    """Each frame of a video is a span too, as in transformers."""
    found = {
        request: [span for item in inputs.mm_items if item.is_image() or item.is_video() for span in item.offsets]
        for request, inputs in enumerate(batch.mm_inputs)
        if inputs is not None
    }
    new, cached = batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu
    ends = [first + count for first, count in zip(cached, new, strict=True)]
    return spans.pieces_of(found, [0, *itertools.accumulate(new)], ends, lengths)


def _attend(pieces: spans.Pieces, dtype: torch.dtype, *, q: Tensor, v_cache: Tensor, **call: Any) -> Tensor:
    """Takes the keywords of SGLang's call for a prefill."""
    out: Tensor = q.new_empty(*q.shape[:2], v_cache.shape[-1], dtype=dtype) if call["out"] is None else call["out"]
    options = {name: call[name] for name in ("max_seqlen_q", "softmax_scale", "softcap", "num_splits")}
    # A descale is one number, which SGLang repeats for each request.
    options |= {name: call[name][0, 0] for name in ("k_descale", "v_descale") if name in call}
    spans.attend(q, call["k_cache"], v_cache, pieces, call["page_table"], call["window_size"][0], out=out, **options)
    return out
