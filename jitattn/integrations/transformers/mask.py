"""What the layers of a model get in place of a dense mask."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from torch import Tensor
from transformers import masking_utils

from jitattn.integrations.transformers.packing import Packing

_NOT_A_TENSOR = (
    "This model computes with its attention mask, but under jitattn the mask is no tensor. "
    "Load the model with attn_implementation='sdpa' or 'eager'."
)


class Question(NamedTuple):
    """What the host must learn from the device before a mask is complete."""

    facts: Tensor  # a few integers
    answer: Callable[..., None]  # takes the mask and those integers


@dataclass(eq=False)
class Mask:
    """Stands in for the (batch, 1, queries, keys) tensor on its way through the model.

    It is returned even for plain causal attention, where None would do for us: a model that applies masks by itself
    would take None for no mask at all. Such a model raises when it touches this.
    """

    arguments: dict[str, Any]  # of the mask function
    window: tuple[int, int] = (-1, -1)
    chunk: int = 0
    is_dense: bool = False  # only `dense` says what it is. The limits and lengths then only save work.
    real_keys: Tensor | None = None  # (batch, 1, 1, keys), for padding that the lengths cannot cut
    key_starts: Tensor | None = None  # each of these is (batch,), and None if it would cut nothing
    key_ends: Tensor | None = None
    query_ends: Tensor | None = None
    packing: Packing | None = None
    question: Question | None = None
    may_be_packed: bool = False  # only the positions can tell, and only the layers get those
    packed_by: Tensor | None = None  # the positions from which `packing` was read
    places: Tensor | None = None  # for a user's hooks, as `positions.places` gives them
    origins: tuple[Hashable, Tensor] | None = None  # those of `Terms`, after the sizes that they are for
    dropped: int = 0  # queries that the model has cut from the start of each row. `packing` still counts them.
    _dense: Tensor | None = None

    ndim = 4

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.arguments["batch_size"], 1, self.arguments["q_length"], self.arguments["kv_length"]

    @property
    def has_terms(self) -> bool:
        return self.is_dense or self.real_keys is not None

    def contiguous(self) -> "Mask":
        return self

    def dense(self) -> Tensor:
        """The pairs that `eager` would let see each other."""
        if self._dense is None:
            no_skip: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            self._dense = masking_utils.sdpa_mask(**self.arguments | no_skip)
        return self._dense  # type: ignore[return-value]

    def visible(self) -> Tensor | None:
        """What a kernel must look up, beyond its limits and lengths."""
        return self.dense() if self.is_dense else self.real_keys

    def __getitem__(self, index: object) -> "Mask":
        """Serves `[:, :, -n:, :]`: Gemma 4's last layers run only on the tokens whose logits are wanted."""
        if not (isinstance(index, tuple) and len(index) == 4 and all(isinstance(each, slice) for each in index)):
            self._refuse()
        queries = self.shape[2]
        if any(each != slice(None) for each in (*index[:2], index[3], slice(None, index[2].stop, index[2].step))):
            self._refuse()
        if not (dropped := index[2].indices(queries)[0]):
            return self
        changes = {"q_length": queries - dropped, "q_offset": self.arguments.get("q_offset", 0) + dropped}
        ends = None if self.query_ends is None else (self.query_ends - dropped).clamp_(min=0)
        dense = None if self._dense is None else self._dense[:, :, dropped:]
        return replace(
            self, arguments=self.arguments | changes, query_ends=ends, dropped=self.dropped + dropped, _dense=dense
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} It asked for .{name}.")

    def _refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)  # torch's operators would swallow a TypeError

    __torch_function__ = classmethod(_refuse)
    __eq__ = __ne__ = __lt__ = __add__ = __mul__ = __rsub__ = __invert__ = _refuse
    __hash__ = object.__hash__
