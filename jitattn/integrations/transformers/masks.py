"""The mask function: turns a mask into limits and lengths, once for all the layers that share it."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from jitattn.integrations.transformers.packing import Packing, packing_at
from jitattn.integrations.transformers.rules import rule_of

_PLAIN = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)
_NOT_A_TENSOR = (
    "This model computes with its attention mask, but under attn_implementation='jitattn' the mask is no tensor. "
    "Load the model with attn_implementation='sdpa' or 'eager'."
)


@dataclass(eq=False)
class Mask:
    """Stands in for the (batch, 1, queries, keys) tensor on its way through the model.

    It is returned even for plain causal attention, where None would do for us: a model that applies masks by itself
    would take None for no mask at all. Such a model raises when it touches this.
    """

    arguments: dict[str, Any]  # of the mask function
    window: tuple[int, int] = (-1, -1)
    chunk: int = 0
    refusal: str | None = None  # why no kernel expresses it. Only `dense` then says what it is.
    key_starts: Tensor | None = None  # each of these is (batch,), and None if it would cut nothing
    key_ends: Tensor | None = None
    query_ends: Tensor | None = None
    packing: Packing | None = None
    may_be_packed: bool = False  # only the positions can tell, and only the layers get those
    _dense: Tensor | None = None

    ndim = 4

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.arguments["batch_size"], 1, self.arguments["q_length"], self.arguments["kv_length"]

    def contiguous(self) -> "Mask":
        return self

    def dense(self) -> Tensor:
        """The additive mask that `eager` would get."""
        if self._dense is None:
            arguments: dict[str, Any] = self.arguments | {"allow_is_bidirectional_skip": False}
            self._dense = masking_utils.eager_mask(**arguments)
        return self._dense

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} It asked for .{name}.")

    def _refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)  # torch's operators would swallow a TypeError

    __torch_function__ = classmethod(_refuse)
    __getitem__ = __eq__ = __ne__ = __lt__ = __add__ = __mul__ = __rsub__ = __invert__ = _refuse
    __hash__ = object.__hash__


class _Inexpressible(Exception):
    pass


def make_mask(**arguments: Any) -> Mask:
    """Takes the keywords of `masking_utils.sdpa_mask`."""
    if isinstance(made := arguments.get("attention_mask"), Mask):
        return made  # with a static cache, `generate` makes the mask and the model then asks for it again
    plain = made is None and arguments.get("mask_function") in _PLAIN
    if torch.compiler.is_compiling() and not plain:
        return _make_mask_outside_graph(**arguments)  # type: ignore[no-any-return]
    if isinstance(offset := arguments.get("q_offset"), Tensor):
        arguments["q_offset"] = offset.clone()  # a static cache advances it in place
    try:
        return _describe(arguments, **arguments)
    except _Inexpressible as reason:
        return Mask(arguments, refusal=str(reason))  # some models make masks that no layer uses


_make_mask_outside_graph = torch.compiler.disable(  # type: ignore[no-untyped-call]
    make_mask, reason="jitattn reads padding and mask functions on the host"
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
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    if (rule := rule_of(mask_function)) is None:
        raise _Inexpressible("the model adds an overlay to its mask, as for image tokens")
    if rule.chunk and (kv_offset or rule.right or rule.sequence_ids is not None):
        raise _Inexpressible("the chunks of its mask do not start at the first key")
    mask = Mask(arguments, (rule.left, rule.right), rule.chunk)
    if rule.sequence_ids is not None:
        ids = rule.sequence_ids
        mask.packing = packing_at(ids.diff(prepend=ids[:, :1] - 1) != 0)
        return mask

    # Kernels align the last query with the last key, so the keys must end there. A static cache has more.
    causal, local = rule.right == 0, mask.window != (-1, -1)
    filled = q_offset + q_length - kv_offset
    ends_there = not isinstance(filled, Tensor) and filled == kv_length
    if local and not ends_there:
        if not causal or (not isinstance(filled, Tensor) and filled > kv_length):
            raise _Inexpressible("the last query does not stand at the last key")
        mask.key_ends = torch.zeros(batch_size, dtype=torch.int32, device=device).add_(filled)
    if attention_mask is None:
        mask.may_be_packed = causal and q_length == kv_length > 1
    else:
        _cut_padding(mask, attention_mask[:, kv_offset : kv_offset + kv_length])
    return mask


def _cut_padding(mask: Mask, real: Tensor) -> None:
    """`real` is (batch, keys), or shorter if the last keys are all padding. This is the one wait for the GPU."""
    batch, _, queries, keys = mask.shape
    real = real.bool().expand(batch, -1)
    seen = real.cumsum(1)
    starts = (seen == 0).sum(1, dtype=torch.int32)
    ends = starts + real.sum(1, dtype=torch.int32)
    gaps = real & (torch.arange(real.shape[1], device=real.device) >= ends[:, None])
    has_gaps, on_left, on_right = torch.stack((gaps.any(), starts.any(), (ends < keys).any())).tolist()
    if has_gaps:
        raise _Inexpressible("attention_mask has padding between tokens; pad on the left to generate")
    if on_left:
        mask.key_starts = starts if mask.key_ends is None else starts.minimum(mask.key_ends)
    if on_right and mask.window[1] != 0:  # under a causal mask, no real token sees the padding on its right
        mask.key_ends = ends
        if mask.window != (-1, -1):
            if on_left:
                raise _Inexpressible("a two-way window has padding on both sides")
            mask.query_ends = (ends + (queries - keys)).clamp_(min=0)
