"""What `--train` adds to a config's layers."""

import re
from dataclasses import replace

from jitattn.aot.layer import Entry
from jitattn.core.config_files import Table
from jitattn.core.log import warn_once
from jitattn.core.options import Op
from jitattn.core.targets import target_of
from jitattn.families import registry

_DROPOUT = re.compile(r"att(ention|n)_(probs_)?(p?drop|dropout)(_prob|_rate|_p)?|dropout_rate")


def dropout_of(config: Table) -> float:
    """The highest rate of attention dropout in a model's config. Its layers are described as they are evaluated."""
    nested = [dropout_of(value) for value in config.values() if isinstance(value, dict)]
    own = [value for key, value in config.items() if _DROPOUT.fullmatch(key) and type(value) is float and value <= 1]
    return max([0.0, *own, *nested])


def warn_if_untrainable(entry: Entry) -> None:
    """A model trains neither absorbed MLA nor sparse layers as such, so they are passed over."""
    if entry.layer.qv or entry.layer.sparse:
        return
    variant = next(replace(entry, kv_dtype=entry.dtype, page_size=()).variants())
    for arch in map(target_of, entry.arch):
        families = (
            each for name in registry.COMPILED for each in registry.candidates(name, Op.BACKWARD, variant, arch)
        )
        if all(reasons := [each.variant_refusal(variant, arch) for each in families]):
            warn_once(f"The backward pass of the layer ({entry.layer}) will run on torch for {arch}: {reasons[-1]}.")
