"""Replaces the rotation, the write and the attention of each layer that matches. Any other layer stays as it is."""

import contextlib
from typing import Any

from torch.fx import GraphModule, Node

from jitattn.integrations.vllm.rotation import patterns
from jitattn.integrations.vllm.rotation.nodes import Mismatch, call_method, target, value
from jitattn.integrations.vllm.rotation.patterns import LookUp, Match, Rotated, Tables


def fuse(module: GraphModule, layers: dict[str, Any], fused: Any) -> int:
    """Returns how many layers now call `fused`."""
    graph, matches = module.graph, []
    for node in graph.nodes:
        if target(node) in patterns.WRITES:
            with contextlib.suppress(Mismatch):
                matches.append(patterns.match(node, layers))
    constant = {by for each in matches if isinstance(by := each.query.by, LookUp) and _is_constant(by)}
    looked_up = dict[LookUp, Tables]()
    for match in matches:
        by, replaced = match.query.by, [match.attention, *match.undisturbed()]
        with graph.inserting_before(match.attention):
            if isinstance(by, LookUp) and not (by in constant and by in looked_up):
                looked_up[by] = _look_up(by)
            rotation = (*looked_up[by], not by.is_neox) if isinstance(by, LookUp) else (*by, False)
            graph.call_function(fused, (*_unrotated_arguments(match), *match.attention.args[3:], *rotation))
        for node in replaced:
            if not node.users:
                graph.erase_node(node)
    module.recompile()
    return len(matches)


def _is_constant(by: LookUp) -> bool:
    """Then a step looks its rows up once. Anything else that has the table or the positions could change them."""
    return all(target(user) == patterns.ROTARY for user in (*by.positions.users, *by.table.users))


def _look_up(by: LookUp) -> Tables:
    rows = call_method(call_method(by.table, "index_select", 0, by.positions), "unflatten", 1, (2, -1))
    rows = call_method(rows, "repeat", 1, 1, 2) if by.is_neox else call_method(rows, "repeat_interleave", 2, 2)
    return Tables(call_method(rows, "select", 1, 0), call_method(rows, "select", 1, 1))


def _unrotated_arguments(match: Match) -> tuple[Any, ...]:
    query, key, third = match.attention.args[:3]
    if target(match.attention) == patterns.LATENT:
        return query, key, _source(match.key, third)
    return _source(match.query, query), _source(match.key, key), third


def _source(rotated: Rotated, like: Any) -> Node:
    source = call_method(rotated.source, "transpose", 1, 2) if isinstance(rotated.by, Tables) else rotated.source
    return call_method(source, "reshape", -1, *value(like).shape[1:])
