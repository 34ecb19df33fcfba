"""The mask function: turns a mask into limits and lengths, once for all the layers that share it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import masking_utils

from jitattn.aot.indexed_models import has_indexer
from jitattn.api.sdpa import FEW_QUERIES
from jitattn.dispatch.operators import is_exporting
from jitattn.integrations.transformers import reach, reading, sparse
from jitattn.integrations.transformers.mask import Mask, Question
from jitattn.integrations.transformers.packing import packing_in_a_graph, starts_by_ids
from jitattn.integrations.transformers.rules import Rule, rule_of


def make_mask(**arguments: Any) -> Mask | Tensor | None:
    """Takes the keywords of `masking_utils.sdpa_mask`."""
    if isinstance(made := arguments.get("attention_mask"), Mask):
        return made  # with a static cache, `generate` makes the mask and the model then asks for it again
    arguments.setdefault("mask_function", masking_utils.causal_mask_function)
    if has_indexer(config := arguments.get("config")):
        return sparse.marked(masking_utils.eager_mask(**arguments), config, arguments["mask_function"])
    if "q_length" not in arguments:
        arguments |= _from_cache_position(**arguments)
    if not torch.compiler.is_compiling():
        return _make_and_enqueue(arguments, for_a_graph=isinstance(arguments.get("q_offset"), Tensor))
    if is_exporting():
        if (mask := _make(arguments)).question:  # an exported graph cannot read the answer on the host
            return Mask(arguments, mask.window, is_dense=True, key_ends=mask.key_ends)
        return mask
    return _make_for_a_graph(arguments)


def _make_for_a_graph(arguments: dict[str, Any]) -> Mask:
    """One break before the layers costs less than looking every key up in each, if the caller allows it."""
    from jitattn.hooks.compiling.dynamo import forbids_breaks

    is_plain = arguments.get("attention_mask") is None and rule_of(arguments["mask_function"]).is_whole
    if not (is_plain or forbids_breaks()):
        return _make_outside_graph(arguments, for_a_graph=True)  # type: ignore[no-any-return]
    mask = _make(arguments)
    if mask.question:  # of padding
        mask.question, mask.real_keys = None, _as_flags(_real_keys(mask), mask)
    return mask


def _from_cache_position(cache_position: Tensor, kv_length: int, kv_offset: int = 0, **_: Any) -> dict[str, Any]:
    """The first releases of transformers 5 list the queries' positions."""
    queries = len(cache_position)
    offset = kv_offset if queries == kv_length else cache_position[0]
    return {"q_length": queries, "q_offset": offset, "device": cache_position.device}


def _make(arguments: dict[str, Any]) -> Mask:
    if isinstance(offset := arguments.get("q_offset"), Tensor):
        arguments["q_offset"] = offset.clone()  # a static cache advances it in place
    rule, real = rule_of(arguments["mask_function"]), arguments.get("attention_mask")
    mask = _describe(arguments, rule, **arguments)
    if rule.sequence_ids is None:
        mask.may_be_packed = _may_be_packed(mask, real is not None)
    if real is not None and (mask.may_be_packed or not mask.is_dense):
        mask.question = _padding_question(_real_keys(mask), mask.shape[3])
    return mask


def _real_keys(mask: Mask) -> Tensor:
    """(batch, keys), or shorter if the last keys are all padding."""
    first, (rows, _, _, keys) = mask.arguments.get("kv_offset", 0), mask.shape
    real: Tensor = mask.arguments["attention_mask"]
    return real[:, first : first + keys].bool().expand(rows, -1)


def _as_flags(real: Tensor, mask: Mask) -> Tensor:
    return functional.pad(real, (0, mask.shape[3] - real.shape[1]))[:, None, None]


def _may_be_packed(mask: Mask, has_attention_mask: bool) -> bool:
    """FlashAttention cuts a lone row by its positions, causal or not, and takes a mask of all ones for none.

    Several causal rows are cut too, as `eager` cuts them where there is no cache.
    """
    rows, _, queries, keys = mask.shape
    if mask.window[1] == 0:
        return queries > 1 and (rows == 1 or not has_attention_mask)
    # The positions are those of the queries, so they say nothing of an encoder's keys.
    return rows == 1 and queries == keys > 1 and not reading.has_cross_attention(mask.arguments.get("config"))


def _make_and_enqueue(arguments: dict[str, Any], for_a_graph: bool) -> Mask:
    mask = _make(arguments)
    if mask.is_dense and mask.shape[2] <= FEW_QUERIES:
        mask.dense()  # a compiled decode step then takes a tensor, and need not trace the mask function
    elif mask.is_dense and mask.window[1] < 0 and not _is_captured(mask):
        mask.question = reading.together(mask.question, reach.question(mask.dense()))
    reading.enqueue(mask, for_a_graph)
    return mask


def _is_captured(mask: Mask) -> bool:
    return torch.device(mask.arguments.get("device", "cpu")).type == "cuda" and torch.cuda.is_current_stream_capturing()


_make_outside_graph = torch.compiler.disable(  # type: ignore[no-untyped-call]
    _make_and_enqueue, reason="jitattn reads padding and mask functions on the host"
)


def _describe(
    arguments: dict[str, Any],
    rule: Rule,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """Apart from padding."""
    mask = Mask(arguments, (rule.left, rule.right), rule.chunk, is_dense=not rule.is_whole)
    if rule.chunk and (mask.is_dense or kv_offset or rule.right or rule.sequence_ids is not None):
        # A kernel's chunks start at its first key, and these may not. None is longer than such a window.
        left = rule.chunk - 1 if rule.left < 0 else rule.left
        mask = Mask(arguments, (left, rule.right), is_dense=True)
    if rule.sequence_ids is not None:
        starts = starts_by_ids(rule.sequence_ids)
        if torch.compiler.is_compiling() and not is_exporting():
            mask.packing = packing_in_a_graph(starts)
        else:
            mask.question = reading.packing_question(starts)
        return mask

    # Kernels align the last query with the last key, so the keys must end there. A static cache has more.
    causal, local = rule.right == 0, mask.window != (-1, -1)
    filled = q_offset + q_length - kv_offset
    ends_there = not isinstance(filled, Tensor) and filled == kv_length
    if local and not ends_there:
        if not causal or (not isinstance(filled, Tensor) and filled > kv_length):
            return Mask(arguments, is_dense=True)
        mask.key_ends = torch.zeros(batch_size, dtype=torch.int32, device=device).add_(filled)
    return mask


def _padding_question(real: Tensor, keys: int) -> Question:
    seen = real.cumsum(1)
    starts = (seen == 0).sum(1, dtype=torch.int32)
    ends = starts + real.sum(1, dtype=torch.int32)
    gaps = real & (torch.arange(real.shape[1], device=real.device) >= ends[:, None])
    facts = torch.stack((gaps.any(), starts.any(), (ends < keys).any()))
    return Question(facts, partial(_cut_padding, real, starts, ends))


def _cut_padding(
    real: Tensor, starts: Tensor, ends: Tensor, mask: Mask, has_gaps: int, on_left: int, on_right: int
) -> None:
    mask.may_be_packed &= not (has_gaps or on_left or on_right)
    if mask.is_dense:
        return
    if on_left:
        mask.key_starts = starts if mask.key_ends is None else starts.minimum(mask.key_ends)
    cuts_right = on_right and mask.window[1] != 0  # under a causal mask, no real token sees the padding on its right
    has_window = mask.window != (-1, -1)
    if has_gaps or (cuts_right and has_window and on_left):  # no kernel takes both key_starts and query_ends
        mask.real_keys = _as_flags(real, mask)
    elif cuts_right:
        mask.key_ends = ends
        if has_window:
            mask.query_ends = (ends + (mask.shape[2] - mask.shape[3])).clamp_(min=0)
