"""The recipes of the latent kernel, which serves MLA through `qv`, and of its merge."""

from jitattn.backends.cuda import shares, templates
from jitattn.backends.cuda.parameters import by_address
from jitattn.compiler.recipe import Recipe
from jitattn.variant import Variant

UNIT_ROWS = STEP_KEYS = 64
REQUEST_BYTES = 8  # of scratch, for the range of shares that hold its pieces
_HANDOVER_AND_BARRIER_BYTES = 11 * 1024
_PARAMETERS = (*shares.PARAMETERS, *by_address("qv"))
READ_ONCE = True
PREFETCH = True


def recipes(variant: Variant) -> tuple[Recipe, Recipe]:
    variant, name = shares.generic(variant)
    block_bytes = STEP_KEYS * sum(templates.row_bytes(n, variant.dtype) for n in (variant.head_dim, variant.head_dim_v))
    constants = {"unit_rows": UNIT_ROWS, "step_keys": STEP_KEYS, "read_keys_once": READ_ONCE, "prefetch": PREFETCH}
    shared_bytes = 3 * block_bytes + _HANDOVER_AND_BARRIER_BYTES
    return (
        templates.recipe("latent", name, variant, constants, _PARAMETERS, threads=384, shared_bytes=shared_bytes),
        templates.recipe(
            "merge", name, variant, constants, _PARAMETERS, threads=variant.head_dim_v // 4, shared_bytes=0
        ),
    )
