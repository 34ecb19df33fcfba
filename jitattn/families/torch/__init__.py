"""Attention in plain torch, for every call on every device: SDPA where it fits, and otherwise a loop over tiles.

On a CPU it reads the lengths, and works request by request. Elsewhere it can do without, so a graph can capture it.
"""

import functools
import importlib

from jitattn.core.dtypes import DTYPES
from jitattn.core.options import Op
from jitattn.families.family import APPEND, FLASH_ATTENTION, HOOKS, ROPE, SPARSE, Family, Serves


def _family(name: str, op: Op, options: frozenset[str], *needs: str) -> Family:
    """Its module, which has a function `run`, is imported at the first call: the registry needs no torch."""
    return Family(
        name=f"torch/{name}",
        op=op,
        serves=Serves(options=options | {"needs_gradients"}, needs=frozenset(needs), dtypes=DTYPES),
        steps=lambda problem: (functools.partial(importlib.import_module(f"{__name__}.{name}").run, problem),),
    )


_ATTENTION = FLASH_ATTENTION | HOOKS | ROPE | {"alibi_slopes", "qv", "block_mask", "dropout_p"}

FAMILIES = (
    _family("sparse", Op.FORWARD, SPARSE, "indices"),
    _family("attention", Op.FORWARD, _ATTENTION),
    _family("backward", Op.BACKWARD, _ATTENTION | {"deterministic"}),
    _family("append", Op.APPEND, APPEND),
    _family("merge", Op.MERGE, frozenset()),
    _family("scatter", Op.SCATTER, frozenset()),
    _family("rotate", Op.ROTATE, frozenset()),
    _family("project", Op.PROJECT, frozenset()),
)
