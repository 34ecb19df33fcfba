"""The mask function: turns a mask into limits and lengths, once for all the layers that share it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from jitattn.integrations.transformers import reading
from jitattn.integrations.transformers.mask import Mask, Question
from jitattn.integrations.transformers.packing import starts_by_ids
from jitattn.integrations.transformers.rules import rule_of, sequence_ids_of

_PLAIN = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)


def make_mask(**arguments: Any) -> Mask:
    """Takes the keywords of `masking_utils.sdpa_mask`."""
    if isinstance(made := arguments.get("attention_mask"), Mask):
        return made  # with a static cache, `generate` makes the mask and the model then asks for it again
    if not torch.compiler.is_compiling():
        return _make_and_enqueue(arguments, for_a_graph=isinstance(arguments.get("q_offset"), Tensor))
    if torch.compiler.is_exporting():
        if (mask := _make(arguments)).question:
            return Mask(arguments, refusal="an exported graph cannot read padding or packing on the host")
        return mask
    if made is None and arguments.get("mask_function") in _PLAIN:
        return _make(arguments)
    return _make_outside_graph(arguments, for_a_graph=True)  # type: ignore[no-any-return]


def _make(arguments: dict[str, Any]) -> Mask:
    if isinstance(offset := arguments.get("q_offset"), Tensor):
        arguments["q_offset"] = offset.clone()  # a static cache advances it in place
    mask, real = _describe(arguments, **arguments), arguments.get("attention_mask")
    if sequence_ids_of(arguments.get("mask_function")) is None:
        mask.may_be_packed = _may_be_packed(mask, real is not None)
    if real is not None and (mask.may_be_packed or not mask.refusal):
        first, (rows, _, _, keys) = arguments.get("kv_offset", 0), mask.shape
        mask.question = _padding_question(real[:, first : first + keys], rows, keys)
    return mask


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
    reading.enqueue(mask := _make(arguments), for_a_graph)
    return mask


_make_outside_graph = torch.compiler.disable(  # type: ignore[no-untyped-call]
    _make_and_enqueue, reason="jitattn reads padding and mask functions on the host"
)


def _describe(
    arguments: dict[str, Any],
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """Apart from padding. A refusal does not raise, as some models make masks that no layer uses."""
    if (rule := rule_of(mask_function)) is None:
        return Mask(arguments, refusal="the model adds an overlay to its mask, as for image tokens")
    if rule.chunk and (kv_offset or rule.right or rule.sequence_ids is not None):
        return Mask(arguments, refusal="the chunks of its mask do not start at the first key")
    mask = Mask(arguments, (rule.left, rule.right), rule.chunk)
    if rule.sequence_ids is not None:
        mask.question = reading.packing_question(starts_by_ids(rule.sequence_ids))
        return mask

    # Kernels align the last query with the last key, so the keys must end there. A static cache has more.
    causal, local = rule.right == 0, mask.window != (-1, -1)
    filled = q_offset + q_length - kv_offset
    ends_there = not isinstance(filled, Tensor) and filled == kv_length
    if local and not ends_there:
        if not causal or (not isinstance(filled, Tensor) and filled > kv_length):
            return Mask(arguments, refusal="the last query does not stand at the last key")
        mask.key_ends = torch.zeros(batch_size, dtype=torch.int32, device=device).add_(filled)
    return mask


def _padding_question(real: Tensor, batch: int, keys: int) -> Question:
    """`real` is (batch, keys), or shorter if the last keys are all padding."""
    real = real.bool().expand(batch, -1)
    seen = real.cumsum(1)
    starts = (seen == 0).sum(1, dtype=torch.int32)
    ends = starts + real.sum(1, dtype=torch.int32)
    gaps = real & (torch.arange(real.shape[1], device=real.device) >= ends[:, None])
    return Question(torch.stack((gaps.any(), starts.any(), (ends < keys).any())), partial(_cut_padding, starts, ends))


def _cut_padding(starts: Tensor, ends: Tensor, mask: Mask, has_gaps: int, on_left: int, on_right: int) -> None:
    mask.may_be_packed &= not (has_gaps or on_left or on_right)
    if mask.refusal:
        return
    if has_gaps:
        mask.refusal = "attention_mask has padding between tokens; pad on the left to generate"
        return
    if on_left:
        mask.key_starts = starts if mask.key_ends is None else starts.minimum(mask.key_ends)
    if on_right and mask.window[1] != 0:  # under a causal mask, no real token sees the padding on its right
        mask.key_ends = ends
        if mask.window != (-1, -1):
            if on_left:
                mask.refusal = "a two-way window has padding on both sides"
            mask.query_ends = (ends + (mask.shape[2] - mask.shape[3])).clamp_(min=0)
