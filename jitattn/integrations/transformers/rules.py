"""Reads the limits of a kernel from one of transformers' mask functions.

Only the function itself says whether a mask has a window, a chunk or an overlay. transformers builds it from a few
closures, which are recognised here by name. Anything else is not guessed at, but evaluated.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils


class Rule(NamedTuple):
    left: int = -1
    right: int = -1
    chunk: int = 0
    sequence_ids: Tensor | None = None  # (batch, tokens): which of the packed sequences holds each token
    is_whole: bool = True  # otherwise the function hides more than the rest of this says


def rule_of(function: Callable[..., Any]) -> Rule:
    return _narrowed(Rule(), function)


def _parts_of(function: Any) -> tuple[str | None, Any]:
    """The function that made one of transformers' closures, and the first thing that the closure holds."""
    if torch.compiler.is_compiling() and type(function) is FunctionType:
        from jitattn.hooks.compiling import dynamo

        home, name = dynamo.home_of(function)
        cells = dynamo.contents_of(function).cells if home == masking_utils.__name__ else ()
        return (name.partition(".")[0], cells[0]) if cells else (None, None)
    if getattr(function, "__module__", None) != masking_utils.__name__ or not function.__closure__:
        return None, None
    return function.__qualname__.partition(".")[0], function.__closure__[0].cell_contents


def _narrowed(rule: Rule, function: Any) -> Rule:
    if function is masking_utils.bidirectional_mask_function:
        return rule
    if function is masking_utils.causal_mask_function:
        return rule._replace(right=0)
    maker, captured = _parts_of(function)
    match maker:
        case "and_masks":
            for part in captured:
                rule = _narrowed(rule, part)
            return rule
        case "sliding_window_overlay" if captured > 0:
            return rule._replace(left=_tighter(rule.left, captured - 1))
        case "sliding_window_bidirectional_overlay" if captured >= 0:
            return rule._replace(left=_tighter(rule.left, captured), right=_tighter(rule.right, captured))
        case "chunked_overlay" if not rule.chunk:
            return rule._replace(chunk=captured)
        case "packed_sequence_mask_function" if rule.sequence_ids is None:
            return rule._replace(sequence_ids=captured)
        case "remap_positions_for_packed_sequence":  # keeps the distances within each sequence
            return _narrowed(rule, captured)
    return rule._replace(is_whole=False)


def _tighter(limit: int, other: int) -> int:
    return other if limit < 0 else min(limit, other)
