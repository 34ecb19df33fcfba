"""The one wait for the GPU in a forward pass, which answers the questions of all its masks.

transformers makes each kind of mask from a copy of its own of `attention_mask`, so no mask can reuse another's answer.
Instead they queue until the last is made, or else until a layer needs one. Which masks are read together changes only
the number of waits, never a result. Only the layers get the positions, so a lone row whose `attention_mask` proves to
be all ones is read a second time, for packing.
"""

import threading
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitattn.integrations.transformers.mask import Mask, Question
from jitattn.integrations.transformers.packing import packing_at, starts_by_positions

# For each of a config's `layer_types` that takes a mask from us, whether that mask has a `local_size`.
_IS_LOCAL = {
    "full_attention": False,
    "hybrid": False,
    "sliding_attention": True,
    "hybrid_sliding": True,
    "chunked_attention": True,
}


_queue = threading.local()  # its `masks` are weak references, as some models make masks that no layer uses


def _field(config: Any, name: str) -> Any:
    """A config's own lookup takes several microseconds, and this runs in every pass."""
    if torch.compiler.is_compiling():
        return getattr(config, name, None)
    try:
        return object.__getattribute__(config, name)
    except AttributeError:
        return None


def has_cross_attention(config: Any) -> bool:
    return bool(_field(config, "is_encoder_decoder") or _field(config, "add_cross_attention"))


def packing_question(starts: Tensor) -> Question:
    """`starts` is (batch, tokens), and true at the first token of each sequence."""
    return Question(starts.sum()[None], partial(_pack, starts))


def _pack(starts: Tensor, mask: Mask, sequences: int) -> None:
    mask.packing = packing_at(starts, sequences)


def together(first: Question | None, second: Question) -> Question:
    if first is None:
        return second

    def answer(mask: Mask, *numbers: int) -> None:
        first.answer(mask, *numbers[: len(first.facts)])
        second.answer(mask, *numbers[len(first.facts) :])

    return Question(torch.cat((first.facts, second.facts)), answer)


def enqueue(mask: Mask, for_a_graph: bool) -> None:
    """Reads as soon as every kind of layer has its mask: the layers may be compiled, and a graph cannot wait."""
    config = mask.arguments.get("config")
    masks = [*_queued_for(config), mask]
    made = {each.arguments.get("local_size") is not None for each in masks}
    wanted = {_IS_LOCAL[kind] for kind in _field(config, "layer_types") or () if kind in _IS_LOCAL}
    # No config says whether a mask for cross-attention will follow.
    more_may_follow = not for_a_graph and (has_cross_attention(config) or _field(config, "is_decoder"))
    if made >= wanted and not more_may_follow:
        _read(masks)
        masks = [each for each in masks if each.may_be_packed]
    _queue.masks = [weakref.ref(each) for each in masks]


def complete(mask: Mask, positions: Tensor | None) -> None:
    """For the first layer that uses the mask. Without `positions`, it does not look for packing."""
    if torch.compiler.is_compiling():
        if mask.question:
            _complete_outside_graph(mask, None)
        if mask.may_be_packed:
            starts_by_positions(positions, mask.shape[0], mask.shape[2], mask.real_keys)
            mask.packing = None
    else:
        _complete(mask, positions)
    mask.may_be_packed = False


def _complete(mask: Mask, positions: Tensor | None) -> None:
    masks = [mask, *(each for each in _queued_for(mask.arguments.get("config")) if each is not mask)]
    if mask.question:  # padding rules packing out
        _read(masks)
    if mask.may_be_packed and mask.packed_by is not positions:
        rows, _, tokens, _ = mask.shape
        starts = starts_by_positions(positions, rows, tokens)
        question = None if starts is None else packing_question(starts)
        for each in masks:
            if each.may_be_packed and not each.question and each.shape[:3] == mask.shape[:3]:
                each.question, each.packed_by, each.packing = question, positions, None
    if mask.question:
        _read(masks)
    _queue.masks = []


_complete_outside_graph = torch.compiler.disable(  # type: ignore[no-untyped-call]
    _complete, reason="jitattn reads padding on the host"
)


def _queued_for(config: Any) -> list[Mask]:
    masks = (reference() for reference in getattr(_queue, "masks", ()))
    return [mask for mask in masks if mask and mask.arguments.get("config") is config]


def _read(masks: list[Mask]) -> None:
    if not (asked := [(mask, mask.question) for mask in masks if mask.question]):
        return
    facts = [question.facts for _, question in asked]
    numbers = (facts[0] if len(facts) == 1 else torch.cat([each.to(facts[0].device) for each in facts])).tolist()
    for mask, question in asked:
        count = len(question.facts)
        question.answer(mask, *numbers[:count])
        mask.question, numbers = None, numbers[count:]
