"""From the tables of a warm-up file to entries."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from jitattn.aot import file_values
from jitattn.aot.layer import Entry, Layer, looks_absorbed
from jitattn.core import config_files
from jitattn.core.config_files import Table
from jitattn.core.dtypes import FP8
from jitattn.core.errors import InputError
from jitattn.core.log import warn_once

Choices: TypeAlias = Mapping[str, tuple[Any, ...]]

FORMAT = 1
MAX_ENTRIES = 2000
MAX_PAGE_SIZES = 100_000  # of all entries together
MAX_GRAPH_BYTES = 4 * 2**20  # likewise

# SGLang's page size and vLLM's, as they come.
_DEFAULTS: Choices = {"arch": (), "dtype": ("bfloat16",), "kv_dtype": ("auto",), "page_size": (1, 16), "tp": (1,)}
_REQUIRED = ("heads", "kv_heads", "head_dim")


def _layer(chosen: dict[str, Any]) -> Layer:
    chosen.setdefault("head_dim_v", chosen["head_dim"])
    chosen.setdefault("qv", looks_absorbed(chosen["head_dim"], chosen["head_dim_v"]))
    layer = Layer(**chosen)
    if layer.heads % layer.kv_heads:
        raise InputError(f"heads is {layer.heads}, which is not a multiple of kv_heads, {layer.kv_heads}.")
    if layer.causal and layer.window[1] > 0:
        raise InputError(f"window is {list(layer.window)}, which looks ahead. Add causal = false, or make its right 0.")
    if layer.qv and layer.head_dim <= layer.head_dim_v:
        raise InputError(f"With qv, head_dim counts the values too, so it must exceed head_dim_v, {layer.head_dim_v}.")
    plain = Layer(layer.heads, 1, layer.head_dim, layer.head_dim_v, causal=layer.causal, qv=layer.qv)
    if layer.sparse and layer.but(sparse=False, sinks=False, train=False, dropout=0.0) != plain:
        raise InputError("sparse is true, so kv_heads must be 1, and the indices alone choose the keys of each query.")
    if layer.rope and layer.qv:
        raise InputError("rope is true, but absorbed MLA (qv) is never rotated as it is read.")
    if layer.block_mask != "none" and not ((graph := layer.graph) and "mask_mod" in graph.results):
        raise InputError(f"block_mask is {layer.block_mask}, but hooks has no mask_mod. JITATTN_RECORD writes both.")
    return layer


def _entry(chosen: dict[str, Any], arch: tuple[str, ...], page_size: tuple[int, ...], origin: str) -> Entry:
    dtype, kv_dtype, ranks = chosen.pop("dtype"), chosen.pop("kv_dtype"), chosen.pop("tp")
    if dtype == "float32":
        warn_once(
            f"{origin} gives float32, for which there are no kernels. Building for bfloat16; --dtype overrides it."
        )
        dtype, kv_dtype = "bfloat16", "auto" if kv_dtype == "float32" else kv_dtype
    if kv_dtype not in ("auto", dtype, FP8):
        raise InputError(f"kv_dtype is {kv_dtype}, but must be auto, {FP8} or the queries' dtype, {dtype}.")
    kv_dtype = dtype if kv_dtype == "auto" else kv_dtype
    return Entry(_layer(chosen).shard(ranks), arch=arch, dtype=dtype, kv_dtype=kv_dtype, page_size=page_size)


def _expand(choices: Choices, origin: str, place: str) -> Iterator[Entry]:
    if missing := [key for key in _REQUIRED if key not in choices]:
        raise InputError(f"{place} lacks {', '.join(missing)}. Each layer needs {', '.join(_REQUIRED)}.")
    varying = dict(choices)
    arch, page_size = tuple(sorted(varying.pop("arch"))), tuple(sorted(set(varying.pop("page_size")) - {0}))
    for combination in itertools.product(*varying.values()):
        try:
            yield _entry(dict(zip(varying, combination, strict=True)), arch, page_size, origin)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None


def layer_tables(document: Table, origin: str) -> list[Table]:
    tables = document.get("layer") or []
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{origin}: layer is {config_files.brief(tables)}, but must be tables, written [[layer]].")
    return tables


def entries(document: Table, overrides: Choices, origin: str) -> list[Entry]:
    """Top-level keys are defaults for every layer. A file with no [[layer]] is itself one layer."""
    config_files.check_format(document.get("format", FORMAT), FORMAT, origin)
    config_files.check_keys(document, [*file_values.PARSERS, "layer", "format"], origin)
    shared = file_values.parse({key: value for key, value in document.items() if key in file_values.PARSERS}, origin)
    layers: list[tuple[Choices, str]] = []
    total = page_sizes = graph_bytes = 0
    for number, table in enumerate(layer_tables(document, origin) or [{}], 1):
        place = f"{origin}, layer {number}"
        choices = {**_DEFAULTS, **shared, **file_values.parse(table, place), **overrides}
        count = math.prod(len(each) for key, each in choices.items() if key not in ("arch", "page_size"))
        total, page_sizes = total + count, page_sizes + count * len(choices["page_size"])
        graph_bytes += count * max(map(len, choices.get("hooks", [""])))
        for amount, limit, what in (
            (total, MAX_ENTRIES, "layers"),
            (page_sizes, MAX_PAGE_SIZES, "pairs of a layer and a page size"),
            (graph_bytes, MAX_GRAPH_BYTES, "bytes of hooks"),
        ):
            if amount > limit:
                raise InputError(f"{origin} expands to more than the limit of {limit} {what}. Shorten its lists.")
        layers.append((choices, place))
    return [entry for choices, place in layers for entry in _expand(choices, origin, place)]
