"""Which of a model's layers have no kernel for what they do, whatever their sizes.

A reader describes a layer by a warm-up file's keys, and may add its `name` and its `traits`.
"""

from collections.abc import Iterable

from jitattn.aot import warmup_file
from jitattn.aot.needs import Needs, Unserved
from jitattn.core.config_files import Table

_REASONS = {
    "sparse": "an indexer chooses the keys of each query",
    "sparse_blocks": "an indexer chooses blocks of keys for each query",
    "compressed": "it attends to compressed keys beside its window",
    "position_bias": "it adds a position bias to its scores",
    "token_sinks": "it has a sink for each token",
    "own_mask": "under transformers, it gets a mask that the model makes itself",
}

# A server has its own code for such a layer, which may well call the plain kernels.
_ALSO_PLAIN = {"own_mask"}


def needs_of(layers: Iterable[Table], dtype: object, overrides: warmup_file.Choices, origin: str) -> Needs:
    plain, unserved = [], []
    for described in layers:
        table = dict(described)
        name, traits = table.pop("name", "attention"), table.pop("traits", [])
        if traits:
            (entry,) = warmup_file.entries(table, {}, origin)
            reason = ", and ".join(_REASONS[trait] for trait in traits)
            unserved.append(Unserved(f"{name} of {origin} ({entry.layer})", f"{reason}."))
        if set(traits) <= _ALSO_PLAIN:
            plain.append(table)
    return Needs(warmup_file.entries({"layer": plain, "dtype": dtype}, overrides, origin) if plain else [], unserved)
