"""Hand-written kernels for Hopper, compiled by NVRTC. Only shapes and host scalars pick a launch, so graphs replay."""

from jitattn.families.sm90 import backward, decode, drafts, mixed, mla, prefill, project, sparse, wide

FAMILIES = (
    sparse.FAMILY,
    mla.FAMILY,
    drafts.FAMILY,
    decode.FAMILY,
    mixed.WIDE_FAMILY,
    wide.FAMILY,
    mixed.FAMILY,
    prefill.FAMILY,
    backward.FAMILY,
    project.FAMILY,
)
