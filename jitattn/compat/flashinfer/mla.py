"""In place of `flashinfer.mla`."""

from jitattn.api.wrappers.mla import BatchMLAPagedAttentionWrapper

__all__ = ["BatchMLAPagedAttentionWrapper"]
