"""What a model's layers need beyond their plain kernels, and which of them have no kernel, whatever their sizes.

A reader describes a layer by a warm-up file's keys, and may add its `name` and its `traits`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from jitattn.aot import warmup_file
from jitattn.aot.layer import Entry, Layer
from jitattn.aot.needs import Needs, Unserved
from jitattn.core.config_files import Table
from jitattn.core.dtypes import FP8
from jitattn.core.packed_keys import PACKINGS, VALUE_DIM
from jitattn.hooks.ir.dense_terms import dense_terms

_REASONS = {
    "sparse": "an indexer chooses the keys of each query, and its heads share no single cache",
    "sparse_blocks": "an indexer chooses blocks of keys for each query",
    "compressed": "it attends to compressed keys beside its window",
    "own_bias": "it adds a position bias to its scores by itself",
    "token_sinks": "it has a sink for each token",
    "own_mask": "under transformers, it gets a mask that the model makes itself",
}

# A server has its own code for such a layer, which may well call the plain kernels.
_ALSO_PLAIN = {"own_mask"}


def _can_be_sparse(layer: Layer) -> bool:
    return layer.kv_heads == 1 and (layer.qv or layer.head_dim == layer.head_dim_v)


def _further(entry: Entry, traits: list[str], chooses_cache: bool) -> Iterator[Entry]:
    layer = entry.layer
    if "sparse" in traits and _can_be_sparse(layer):
        sparse = Layer(layer.heads, 1, layer.head_dim, layer.head_dim_v, qv=layer.qv, sparse=True)
        is_packed = entry.dtype == "bfloat16" and layer.head_dim in PACKINGS and layer.head_dim_v == VALUE_DIM
        kv_dtype = FP8 if chooses_cache and is_packed else entry.kv_dtype  # a server packs it without being asked
        yield replace(entry, layer=sparse, kv_dtype=kv_dtype, page_size=())
    if not layer.qv and not {"position_bias", "additive_mask"}.isdisjoint(traits):  # only transformers passes these
        layer = replace(layer, hooks=dense_terms(bias=entry.dtype).to_json())
        if "additive_mask" in traits:
            layer = layer.but(causal=False, window=(-1, -1), chunk=0)
        yield replace(entry, layer=layer, kv_dtype=entry.dtype, page_size=())


def needs_of(layers: Iterable[Table], dtype: object, overrides: warmup_file.Choices, origin: str) -> Needs:
    plain, further, unserved = [], list[Entry](), []
    for described in layers:
        table = dict(described)
        name, traits = table.pop("name", "attention"), table.pop("traits", [])
        lacking = [trait for trait in traits if trait in _REASONS]
        if traits:
            (entry,) = warmup_file.entries(table, {}, origin)
            if "sparse" in traits and (_can_be_sparse(entry.layer) or "additive_mask" in traits):
                lacking.remove("sparse")
        if lacking:
            reason = ", and ".join(map(_REASONS.__getitem__, lacking))
            unserved.append(Unserved(f"{name} of {origin} ({entry.layer})", f"{reason}."))
        elif traits:
            for each in warmup_file.entries({"layer": table, "dtype": dtype}, overrides, origin):
                further += _further(each, traits, chooses_cache="auto" in overrides.get("kv_dtype", ("auto",)))
        if set(lacking) <= _ALSO_PLAIN:
            plain.append(table)
    entries = warmup_file.entries({"layer": plain, "dtype": dtype}, overrides, origin) if plain else []
    return Needs(entries + further, unserved)
