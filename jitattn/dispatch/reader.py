"""Reads a call into layouts and checked scalars, for the checks between its arguments to build on."""

from typing import Any, Self

import torch
from torch import Tensor

from jitattn.core.dtypes import ITEM_BYTES
from jitattn.core.options import MOVING, OPTIONS
from jitattn.core.problem import Arguments, Call, Layout, Problem
from jitattn.dispatch.spellings import NAMES, PLAIN

_DTYPE_NAMES = {getattr(torch, name): name for name in (*ITEM_BYTES, "int32")}
_TENSORS = {name: option.kind for name, option in OPTIONS.items() if option.is_tensor}
_SCALARS = {name: (option.kind.check, option.default) for name, option in OPTIONS.items() if option.kind.check}
_NEVER_NONE = frozenset(name for name, option in OPTIONS.items() if not option.kind.takes_none)
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}

_blank = object.__new__
_named = tuple.__new__  # makes a NamedTuple in half the time of its constructor


class Reader:
    """`layouts` describes the tensors that are present, by the names of their options.

    `options` is the start of a problem: each scalar that is not at its default, as a plain number within its range.
    """

    def __init__(self, call: Call) -> None:
        self.names = NAMES[call.get("entry", PLAIN)]
        self.layouts: dict[str, Layout] = {}
        self.device, self.options = self._read(call)
        self._tensors = [(field, type(call[field]), layout, *layout) for field, layout in self.layouts.items()]
        self._moving = [(name, self.names[name], _SCALARS[name][0]) for name in vars(self.options) if name in MOVING]

    def resized(self, call: Call) -> Self | None:
        """A copy with the sizes of another call of the same layer. None if that has another class of tensor.

        Its `layouts` are those of its `options`.
        """
        other, problem, arguments = _blank(type(self)), _blank(Problem), _blank(Arguments)
        other.__dict__ = self.__dict__.copy()
        scalars = problem.__dict__ = self.options.__dict__.copy()
        layouts = arguments.__dict__ = other.layouts = {}
        other.options, scalars["layouts"] = problem, arguments
        for field, kind, known, known_shape, known_strides, dtype in self._tensors:
            if type(tensor := call[field]) is not kind:
                return None
            # The layer's key says whether a last stride is 1.
            shape, strides = tensor.shape, known_strides if known_strides == (1,) else tensor.stride()
            is_known = shape == known_shape and strides == known_strides  # as a cache's is
            layouts[field] = known if is_known else _named(Layout, (tuple(shape), strides, dtype))
        for field, name, check in self._moving:
            scalars[field] = check(name, call[field])
        return other

    def _read(self, call: Call) -> tuple[Any, Problem]:
        device, first, layouts, scalars = None, "", self.layouts, {}
        for field, value in call.items():
            if value is _DEFAULTS.get(field):  # as most are
                continue
            if field in _TENSORS:
                if not isinstance(value, Tensor):
                    name, kind = self.names[field], type(value).__name__
                    raise TypeError(f"{name} has type {kind}, but must be a torch.Tensor on q's device.")
                if value.layout is not torch.strided or value.is_nested or value.is_meta:
                    raise TypeError(f"{self.names[field]} is a sparse, nested or meta tensor, but must be a plain one.")
                if device is None:
                    device, first = value.device, field
                elif value.device != device:
                    raise ValueError(
                        f"{self.names[field]} is on {value.device}, but {self.names[first]} is on {device}. "
                        "Move all tensors to one device."
                    )
                dtype = _DTYPE_NAMES.get(value.dtype) or str(value.dtype).removeprefix("torch.")
                layouts[field] = _named(Layout, (tuple(value.shape), value.stride(), dtype))
            elif field in _SCALARS and (value is not None or field in _NEVER_NONE):
                check, default = _SCALARS[field]
                is_default = type(value) is type(default) and value == default
                if not is_default and (value := check(self.names[field], value)) != default:
                    scalars[field] = value
        return device, Problem(**scalars)

    def _bad_shape(self, field: str, wanted: object, fix: str = "") -> ValueError:
        return ValueError(f"{self.names[field]} has shape {self.layouts[field].shape}, but must be {wanted}.{fix}")

    def _bad_dtype(self, field: str, wanted: str, example: str) -> TypeError:
        name, dtype = self.names[field], self.layouts[field].dtype
        return TypeError(f"{name} has dtype torch.{dtype}, but must be {wanted}. Pass {name}.to(torch.{example}).")

    def _require(self, *fields: str) -> None:
        for field in fields:
            if field not in self.layouts:
                raise TypeError(f"{self.names[field]} is None, but must be a torch.Tensor.")

    def _check_both_or_neither(self, first: str, second: str) -> None:
        if (first in self.layouts) != (second in self.layouts):
            given, missing = (first, second) if first in self.layouts else (second, first)
            raise ValueError(f"{self.names[given]} is given, but {self.names[missing]} is None. Pass both or neither.")

    def _check_sinks(self) -> None:
        layouts, heads = self.layouts, self.options.heads
        if "sinks" in layouts:
            if layouts["sinks"].shape != (heads,):
                raise self._bad_shape("sinks", f"({heads},): one logit for each query head")
            if layouts["sinks"].dtype not in ("bfloat16", "float16", "float32"):
                raise self._bad_dtype("sinks", "bfloat16, float16 or float32", "float32")
