"""Compile targets: their names, what each has, and which GPUs can stand in for them."""

import re

from jitattn.core.errors import InputError

_PRODUCTS = {
    (8, 0): "A100 A800 A30",
    (8, 6): "A10 A10G A16 A40 RTXA6000 RTX3090",
    (8, 9): "L4 L20 L40 L40S RTX4090",
    (9, 0): "H100 H200 H800 H20 GH200 HOPPER",
    (10, 0): "B100 B200 GB200",
    (10, 3): "B300 GB300",
    (12, 0): "RTX5090 RTXPRO6000",
}
_CAPABILITIES = {*_PRODUCTS, (7, 0), (7, 5), (8, 7), (11, 0), (12, 1)}

# The most shared memory that one CTA may have. An SM has 1 KB more, and reserves that much for each of its CTAs.
SHARED_BYTES = {
    **dict.fromkeys(("sm_80", "sm_87"), 163 * 1024),
    **dict.fromkeys(("sm_86", "sm_89", "sm_120a", "sm_121a"), 99 * 1024),
    **dict.fromkeys(("sm_90a", "sm_100a", "sm_103a"), 227 * 1024),
}
RESERVED_BYTES = 1024
HOPPER = "sm_90a"

# Those whose kernels multiply with mma.sync, and have no instruction that a later GPU lacks.
MMA_SYNC = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_120a", "sm_121a")
FIRST_WITH_FP8 = 89
ON = "-on-"


def arch_of(major: int, minor: int) -> str:
    """From Hopper on, the fast instructions exist only in the `a` target of each capability."""
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def parse_arch(value: object) -> str:
    """The target for `sm_90a`, `sm90`, `90`, `9.0`, `H100` and the like."""
    text = re.sub(r"NVIDIA|GEFORCE|[\s_-]", "", str(value).upper())
    if digits := re.fullmatch(r"(?:SM|COMPUTE)?(\d{1,2})\.?(\d)A?", text):
        capability = int(digits[1]), int(digits[2])
        if capability in _CAPABILITIES:
            return arch_of(*capability)
    model = re.sub(r"(SXM\d?|PCIE|NVL|(40|80|94|96|141)GB|HBM\dE?)+$", "", text)
    for capability, products in _PRODUCTS.items():
        if model in products.split():
            return arch_of(*capability)
    raise InputError(f"{value!r} is not a GPU architecture. Name one as sm_90a, 9.0 or H100 would.")


def parse_build(value: object) -> str:
    """A target, or one that another GPU stands in for, as in `sm_80-on-sm_90a`."""
    return stand_in(*(parse_arch(part(str(value))) for part in (target_of, gpu_of)))


def capability_of(arch: str) -> int:
    """86 for `sm_86`."""
    return int(re.sub(r"\D", "", arch))


def stand_in(target: str, gpu: str) -> str:
    """What is built where `gpu` runs the kernels of `target`. By this name, it never passes for either one's own."""
    if target == gpu:
        return gpu
    if target not in MMA_SYNC:
        raise InputError(
            f"The kernels of {target} run on no other GPU, such as this {gpu}. Those of {', '.join(MMA_SYNC)} do."
        )
    if SHARED_BYTES.get(gpu, 0) < SHARED_BYTES[target]:
        raise InputError(f"The kernels of {target} need more shared memory than this {gpu} has.")
    if capability_of(gpu) < FIRST_WITH_FP8 <= capability_of(target):
        raise InputError(f"The kernels of {target} have instructions for fp8, which this {gpu} lacks.")
    return target + ON + gpu


def target_of(build: str) -> str:
    """Whose families, tiles and instructions a build has."""
    return build.partition(ON)[0]


def gpu_of(build: str) -> str:
    """What a build is assembled for."""
    return build.rpartition(ON)[2]
