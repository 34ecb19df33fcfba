"""In place of `flashinfer.quantization`, for packing masks."""

from jitattn.api.wrappers.bits import packbits, segment_packbits

__all__ = ["packbits", "segment_packbits"]
