"""A kind of attention layer, and every variant that serving it can call for."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from jitattn.core.dtypes import DType
from jitattn.core.errors import InputError
from jitattn.core.options import IN_FILES, SPECIALISING, record
from jitattn.core.variant import Blocks, Variant, mask_for
from jitattn.hooks.ir.custom_mask import with_custom_mask
from jitattn.hooks.ir.graph import Hooks

# A table names these even at their defaults. It leaves out the others, so that older releases can read it.
_ALWAYS_NAMED = ("causal", "window", "chunk", "softcap", "sinks", "alibi")


def looks_absorbed(head_dim: int, head_dim_v: int) -> bool:
    """Keys of 576 with values of 512 can only be MLA's latent cache, so such a layer need not say so."""
    return head_dim > max(256, head_dim_v)


@dataclass(frozen=True, order=True)
class Layer(record((each.file_key, not each.is_tensor and each.default) for each in IN_FILES)):  # type: ignore[misc]
    """Also has a field for each option with a `file_key`. With `qv`, head_dim counts the values too."""

    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    _: dataclasses.KW_ONLY
    causal: bool = True
    window: tuple[int, int] = (-1, -1)  # inclusive; -1: no limit
    custom_mask: bool = False  # some of its calls through the plan/run wrappers have one
    block_mask: Blocks = "none"
    hooks: str = ""  # their graph, as JSON
    train: bool = False  # its backward pass is wanted too

    @property
    def graph(self) -> Hooks | None:
        return Hooks.from_json(self.hooks) if self.hooks else None

    def __str__(self) -> str:
        dims = f"{self.head_dim}" + (f"/{self.head_dim_v}" if self.head_dim_v != self.head_dim else "")
        parts = [f"{self.heads}/{self.kv_heads} heads of {dims}", "causal" if self.causal else "not causal"]
        for key, default in DEFAULTS.items():
            if key != "causal" and (value := getattr(self, key)) != default:
                value = (
                    self.graph.digest if key == "hooks" and self.graph else list(value) if key == "window" else value
                )
                parts.append(
                    key if value is True else f"no {key}" if value is False else f"{key} {value}".removesuffix(".0")
                )
        return ", ".join(parts)

    def table(self) -> dict[str, Any]:
        table = {key: getattr(self, key) for key in ("heads", "kv_heads", "head_dim", "head_dim_v", *_ALWAYS_NAMED)}
        implied = DEFAULTS | {"qv": looks_absorbed(self.head_dim, self.head_dim_v)}
        others = {key: value for key, default in implied.items() if (value := getattr(self, key)) != default}
        return table | others | {"window": list(self.window)}

    def but(self, **fields: Any) -> "Layer":
        """`replace`, for the fields that come from the table of options, which a type checker cannot see."""
        return replace(self, **fields)

    def shard(self, ranks: int) -> "Layer":
        """One rank's part under tensor parallelism. Where KV heads are fewer than ranks, servers replicate them."""
        if self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0):
            return replace(self, heads=self.heads // ranks, kv_heads=max(1, self.kv_heads // ranks))
        if not self.causal:
            return self  # servers run an encoder that they cannot divide whole on each rank
        raise InputError(f"tp is {ranks}, but the layer ({self}) cannot be divided among {ranks} ranks.")


DEFAULTS = {each.name: each.default for each in dataclasses.fields(Layer) if each.default is not dataclasses.MISSING}


@dataclass(frozen=True, slots=True, order=True)
class Entry:
    """A layer with the ways in which it is served: one [[layer]] of a warm-up file."""

    layer: Layer
    arch: tuple[str, ...]
    dtype: DType
    kv_dtype: DType
    page_size: tuple[int, ...]

    def table(self, *, defaults: bool = False) -> dict[str, Any]:
        """As a warm-up file spells it."""
        layer = self.layer
        usual: dict[str, Any] = Layer(0, 0, 0, layer.head_dim).table() | {"arch": [], "kv_dtype": self.dtype}
        served = {"arch": list(self.arch), "dtype": self.dtype, "kv_dtype": self.kv_dtype}
        table = layer.table() | served | {"page_size": list(self.page_size)}
        if defaults:
            return DEFAULTS | table | {"qv": layer.qv, "tp": 1}
        return {key: value for key, value in table.items() if key not in usual or value != usual[key]}

    def variants(self) -> Iterator[Variant]:
        """Servers also call a layer with no mask, for a prefix or a decode step, and on fresh, unpaged keys."""
        layer = self.layer
        if layer.sparse:  # it prefills over 16-bit keys, whatever its cache
            for kv_dtype in dict.fromkeys((self.dtype, self.kv_dtype)):
                sizes = layer.head_dim, layer.head_dim_v
                yield Variant(self.dtype, kv_dtype, *sizes, group_size=layer.heads, indices=True)
            return
        left, right = layer.window
        masks = sorted({mask_for(left, 0 if layer.causal else right, layer.chunk), "full"})
        masking = list(itertools.product(masks, [layer.graph]))
        if layer.custom_mask:  # it takes the place of the causal mask, and the window's left side stays
            masking.append((mask_for(left, -1, 0), with_custom_mask(layer.graph)))
        forms = {(self.dtype, self.dtype, 0)}
        for page_size in (0, *self.page_size):
            forms |= {(self.dtype, self.kv_dtype, page_size), (self.kv_dtype, self.kv_dtype, page_size)}
        switches = {each.name: bool(getattr(layer, each.file_key)) for each in SPECIALISING}
        drops = sorted({False, switches["dropout_p"]})  # a model that is evaluated drops nothing
        for (mask, hooks), (dtype, kv_dtype, page_size), dropout in itertools.product(masking, sorted(forms), drops):
            yield Variant(
                dtype=dtype,
                kv_dtype=kv_dtype,
                head_dim=layer.head_dim - layer.head_dim_v if layer.qv else layer.head_dim,
                head_dim_v=layer.head_dim_v,
                group_size=layer.heads // layer.kv_heads,
                mask=mask,
                page_size=page_size,
                hooks=hooks,
                blocks="shared" if layer.block_mask == "per_head" and layer.heads == 1 else layer.block_mask,
                **switches | {"dropout_p": dropout},
            )
