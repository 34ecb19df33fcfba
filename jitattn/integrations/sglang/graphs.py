"""Fills a decode's lengths and page table inside its CUDA graph.

SGLang launches that Triton kernel from Python before each replay, and again for each step of a draft.
"""
# mypy: disable-error-code="import-not-found, misc"

from typing import Any

from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend


class FillsInGraph(FlashAttentionBackend):
    def _set_decode_page_metadata(self, plan: Any, metadata: Any, *batch: Any) -> None:
        """The batch is the requests' rows, their lengths, and what a step adds to those."""
        if not getattr(metadata, "jitattn_fills_in_graph", False):
            metadata.jitattn_batch = batch
            super()._set_decode_page_metadata(plan, metadata, *batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """SGLang has just prepared this batch from the graph's own buffers, which it refills for each replay."""
        super().init_forward_metadata_in_graph(forward_batch)
        if batch := getattr(self.forward_metadata, "jitattn_batch", None):
            _, lengths, _ = batch
            if lengths.data_ptr() == forward_batch.seq_lens.data_ptr() and self._fill_stands_alone(forward_batch):
                super()._set_decode_page_metadata(None, self.forward_metadata, *batch)
                self.forward_metadata.jitattn_fills_in_graph = True

    def _fill_stands_alone(self, batch: Any) -> bool:
        """Whether it needs nothing from the host, and SGLang does nothing with its results before the replay."""
        ids = getattr(self, "runner_ids", None) or self.kv_index_translator  # the second is 0.5's name
        if ids.is_translating or getattr(self, "_draft_kv_ring", None) is not None:
            return False
        is_whole_batch = batch.tbo_parent_token_range is None  # a half has copies of the graph's buffers
        return is_whole_batch and not (self.has_local_attention or self.is_encoder_decoder)
