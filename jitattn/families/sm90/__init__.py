"""Hand-written kernels for Hopper, compiled by NVRTC. Only shapes and host scalars pick a launch, so graphs replay."""

from jitattn.families.sm90 import decode, mixed, mla, prefill, sparse

FAMILIES = (sparse.FAMILY, mla.FAMILY, decode.FAMILY, mixed.FAMILY, prefill.FAMILY)
