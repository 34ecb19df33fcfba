"""What a server's plugin makes of a model's layers, where that differs from the model's config."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from jitattn.aot.layer import Entry, Layer
from jitattn.aot.needs import Needs, Unserved
from jitattn.aot.warmup_file import Choices
from jitattn.core import config_files
from jitattn.core.errors import InputError


class Server(NamedTuple):
    name: str
    page_step: int  # every page size is a multiple of it
    page_sizes: tuple[int, ...]  # that it may choose by itself
    max_head_dim: int
    latent_dims: tuple[int, ...] = ()  # of the MLA keys that it serves
    sparse_dims: tuple[int, ...] = ()


# vLLM enlarges its blocks to match those of other layers, as in hybrid models. A kernel depends on a page size only
# through the divisor that it shares with a tile's keys, so the sizes up to the widest tile stand for all.
VLLM = Server("vLLM", 16, tuple(range(16, 129, 16)), max_head_dim=512, latent_dims=(576,), sparse_dims=(512, 576))
VLLM_LATENT_PAGE_SIZE = 64  # the plugin's choice for MLA: a tile of keys, which TMA copies in a quarter of the boxes

SGLANG = Server("SGLang", page_step=1, page_sizes=(1,), max_head_dim=512, latent_dims=(576,), sparse_dims=(512, 576))

_BY_NAME = {each.name.lower(): each for each in (VLLM, SGLANG)}


def named(name: object) -> Server:
    if not (server := _BY_NAME.get(str(name).strip().lower())):
        raise InputError(f"server is {config_files.brief(name)}, but must be {' or '.join(_BY_NAME)}.")
    return server


def with_page_sizes(overrides: Choices, server: Server) -> Choices:
    """A size that the user gives is added, since it is only where the server starts: see `VLLM`.

    SGLang verifies a tree of drafts over pages of one token, whatever the size of its own.
    """
    given = overrides.get("page_size", ())
    for size in given:
        if not size or size % server.page_step:
            raise InputError(f"page_size is {size}, but {server.name} has no such pages.")
    return {**overrides, "page_size": (*server.page_sizes, *given)}


def _refusal(layer: Layer, server: Server) -> str | None:
    if layer.sparse or layer.qv:
        kind, dims = ("sparse attention", server.sparse_dims) if layer.sparse else ("MLA", server.latent_dims)
        refusal = f"jitattn's plugin for {server.name} does not serve {kind} with keys of {layer.head_dim}."
        return None if layer.head_dim in dims else refusal
    if max(layer.head_dim, layer.head_dim_v) > server.max_head_dim:
        return f"in {server.name}, heads end at {server.max_head_dim}."
    return None


def _forms(entry: Entry) -> Iterator[Entry]:
    """Both servers cut chunks into requests of their own, and drop a window for some models and under some flags."""
    layer = entry.layer
    if not layer.chunk:
        yield entry
    if layer.chunk or layer.window != (-1, -1):
        yield replace(entry, layer=layer.but(chunk=0, window=(-1, -1)))


def applied(needs: Needs, server: Server) -> Needs:
    entries, unserved = list[Entry](), list(needs.unserved)
    for entry in needs.entries:
        if reason := _refusal(entry.layer, server):
            unserved.append(Unserved(f"the layer ({entry.layer})", reason))
        else:
            entries += _forms(entry)
    return Needs(entries, unserved)
