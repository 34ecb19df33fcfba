"""The layers whose rotary embedding can join their attention, as a Dynamo graph spells them."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from jitattn.families.cuda.rotate import THREAD_CHANNELS
from jitattn.integrations.vllm.rotation.nodes import arguments, before, has_shape, require, target, value

PLAIN, LATENT = "vllm::unified_attention_with_output", "vllm::unified_mla_attention_with_output"
WRITES = {PLAIN: "vllm::unified_kv_cache_update", LATENT: "vllm::unified_mla_kv_cache_update"}
ROTARY = "vllm_ir::rotary_embedding"

_RESHAPES = "view", "reshape", "contiguous"
_VIEWS = *_RESHAPES, "transpose", "unsqueeze", operator.getitem
_PURE = *_VIEWS, ROTARY, "size", torch.Size, torch.empty, torch.cat, operator.neg, operator.mul, operator.add


class Tables(NamedTuple):
    """transformers' models have a row for each token."""

    cos: Node
    sin: Node


class LookUp(NamedTuple):
    """vLLM's own have one table, with a row of cosines and then sines for each position."""

    positions: Node
    table: Node
    is_neox: bool


class Rotated(NamedTuple):
    source: Node
    by: Tables | LookUp
    first_read: Node


class Match(NamedTuple):
    query: Rotated
    key: Rotated
    attention: Node
    effects: tuple[Node, ...]  # the write to the cache, and any to the queries

    def undisturbed(self) -> Iterator[Node]:
        """The nodes from the attention backwards, up to the first other one that might write to a tensor."""
        node = self.attention.prev
        while node in self.effects or target(node) in _PURE:
            yield node
            node = node.prev


def match(attention: Any, layers: dict[str, Any]) -> Match:
    others = dict(attention.kwargs)
    write = others.pop("kv_cache_dummy_dep", None)
    require(len(attention.args) == 5 and all(each is None for each in others.values()))
    query, key, third, _, name = attention.args
    require(target(write) == WRITES[target(attention)] and write.args[:2] == (key, third))
    layer = layers[name if isinstance(name, str) else value(name).real_obj.value]
    require(getattr(layer.impl, "takes_rotation", False))
    if target(attention) == PLAIN:
        found = Match(_projected(query), _projected(key), attention, (write,))
    else:  # the key is the latent, and its rotary part comes third
        rotated, assignment = _assigned(query, layer.qk_nope_head_dim, attention)
        found = Match(rotated, _by_vllm(third, third), attention, (write, assignment))
    # The sources and the tables will be read later than they were.
    require({found.query.first_read, found.key.first_read, *found.effects} <= {*found.undisturbed()})
    require(found.query.by == found.key.by)
    return found


def _projected(heads: Node) -> Rotated:
    """Only straight from a projection. After a norm, Inductor rotates in the norm's kernel at no cost."""
    result = before(heads, *_RESHAPES)
    rotated = (_by_transformers if target(result) == "transpose" else _by_vllm)(result, heads)
    require(target(before(rotated.source, *_VIEWS)) == "split")
    return rotated


def _assigned(query: Node, nope: int, attention: Node) -> tuple[Rotated, Node]:
    """MLA's `q[..., nope:] = rotated(q[..., nope:])`."""
    require(len(query.users) == 3)
    rope, assignment, last = sorted(query.users)
    *place, result = arguments(assignment, operator.setitem, 3)
    require(last is attention and tuple(place) == arguments(rope, operator.getitem, 2) == (query, _from(nope)))
    rotated = _by_vllm(result, rope)
    require(rotated.source is rope and len(rope.users) == 1)
    return rotated, assignment


def _by_vllm(result: Node, heads: Node) -> Rotated:
    rotary, index = arguments(result, operator.getitem, 2)
    positions, *sources, head_size, table, is_neox = arguments(rotary, ROTARY, 6)
    _, count, dim = value(heads).shape
    require(value(positions).ndim == 1 and dim == head_size and _kernel_takes(table, heads))
    require(math.prod(value(sources[index]).shape[1:]) == count * dim)
    return Rotated(sources[index], LookUp(positions, table, is_neox), rotary)


def _by_transformers(result: Node, heads: Node) -> Rotated:
    """`(x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin).transpose(1, 2)`, over (1, heads, tokens, dim)."""
    total, *axes = arguments(result, "transpose", 3)
    straight, across = arguments(total, operator.add, 2)
    (source, cos), (swapped, sin) = (arguments(each, operator.mul, 2) for each in (straight, across))
    halves, axis = arguments(swapped, torch.cat, 2)
    tokens, count, dim = value(heads).shape
    require(axes == [1, 2] and axis == -1 and len(halves) == 2 and has_shape(source, 1, count, tokens, dim))
    (second,) = arguments(halves[0], operator.neg, 1)
    require(arguments(second, operator.getitem, 2) == (source, _from(dim // 2)))
    require(arguments(halves[1], operator.getitem, 2) == (source, (..., slice(dim // 2))))
    tables = [arguments(each, "unsqueeze", 2) for each in (cos, sin)]
    require(all(at == 1 and has_shape(table, 1, tokens, dim) and _kernel_takes(table, heads) for table, at in tables))
    return Rotated(source, Tables(*(table for table, _ in tables)), min(straight, halves[0]))


def _kernel_takes(table: Node, heads: Node) -> bool:
    entries, tokens = value(table), value(heads)
    is_in_steps = entries.shape[-1] % THREAD_CHANNELS == tokens.shape[-1] % THREAD_CHANNELS == 0
    return bool(is_in_steps and entries.dtype == tokens.dtype and entries.is_contiguous())


def _from(first: int) -> tuple[Any, ...]:
    return ..., slice(first, None)
