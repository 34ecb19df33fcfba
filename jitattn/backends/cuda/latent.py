"""The recipes of the latent kernel, which serves MLA through `qv`, and of its merge."""

import math

from jitattn.backends.cuda import shares, templates
from jitattn.backends.cuda.parameters import by_address
from jitattn.backends.cuda.templates import Loader, row_bytes
from jitattn.compiler.recipe import Recipe
from jitattn.variant import Variant

UNIT_ROWS = STEP_KEYS = 64
REQUEST_BYTES = 8  # of scratch, for the range of shares that hold its pieces
_ROTARY_QUERY_AND_BARRIER_BYTES = 11 * 1024
_PARAMETERS = (*shares.PARAMETERS, *by_address("qv"))
_CONSTANTS = {"unit_rows": UNIT_ROWS, "step_keys": STEP_KEYS}


def box_keys(variant: Variant) -> int:
    return math.gcd(variant.page_size, STEP_KEYS)


def loaders(variant: Variant) -> tuple[Loader, ...]:
    """The first is the fastest. The last also serves left padding, which like a window starts keys inside a box."""
    boxes = variant.page_size and box_keys(variant) % 8 == 0 and variant.mask != "local"
    return ("page_boxes", "gather") if boxes else ("gather",)


def recipe(variant: Variant, loader: Loader) -> Recipe:
    suffix, constants, keys_and_values = templates.loading(loader, variant.page_size, box_keys(variant))
    variant, name = shares.generic(variant)
    block_bytes = STEP_KEYS * sum(row_bytes(size, variant.dtype) for size in (variant.head_dim, variant.head_dim_v))
    constants |= {"block_keys": STEP_KEYS, "gatherers": 4, "reads_keys_once": True}
    # The scorer's registers leave room for a quarter of the output. The rest is one product or two.
    constants |= {"scorer_columns": variant.head_dim_v // 4, "product_columns": 192}
    return templates.recipe(
        "latent",
        name + suffix,
        variant,
        constants | _CONSTANTS,
        (*keys_and_values, *_PARAMETERS),
        threads=256,
        shared_bytes=3 * block_bytes + _ROTARY_QUERY_AND_BARRIER_BYTES,
    )


def merge_recipe(variant: Variant) -> Recipe:
    variant, name = shares.generic(variant)
    threads = variant.head_dim_v // 4
    return templates.recipe("merge", name, variant, _CONSTANTS, _PARAMETERS, threads=threads, shared_bytes=0)
