"""What each compile target has, and the names of builds in which one target's kernels run on another GPU."""

import re

# The most shared memory that one CTA may have. An SM has 1 KB more, and reserves that much for each of its CTAs.
SHARED_BYTES = {
    **dict.fromkeys(("sm_80", "sm_87"), 163 * 1024),
    **dict.fromkeys(("sm_86", "sm_89", "sm_120a", "sm_121a"), 99 * 1024),
    **dict.fromkeys(("sm_90a", "sm_100a", "sm_103a"), 227 * 1024),
}
RESERVED_BYTES = 1024
HOPPER = "sm_90a"


def capability_of(arch: str) -> int:
    """86 for `sm_86`."""
    return int(re.sub(r"\D", "", arch))
