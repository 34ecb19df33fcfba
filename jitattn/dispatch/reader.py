"""Reads a call into layouts and checked scalars, for the checks between its arguments to build on."""

from typing import Any, Self

import torch
from torch import Tensor

from jitattn.core.dtypes import ITEM_BYTES
from jitattn.core.options import OPTIONS, SIZES
from jitattn.core.problem import Call, Layout, Problem
from jitattn.core.scalars import count
from jitattn.dispatch.spellings import NAMES, PLAIN

_DTYPE_NAMES = {getattr(torch, name): name for name in (*ITEM_BYTES, "int32")}
_TENSORS = {name: option.kind for name, option in OPTIONS.items() if option.is_tensor}
_SCALARS = {name: (option.kind.check, option.default) for name, option in OPTIONS.items() if option.kind.check}
_NEVER_NONE = frozenset(name for name, option in OPTIONS.items() if not option.kind.takes_none)
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}

_named = tuple.__new__  # makes a NamedTuple in half the time of its constructor


class Reader:
    """`layouts` describes the tensors that are present, by the names of their options.

    `options` is the start of a problem: each scalar that is not at its default, as a plain number within its range.
    """

    def __init__(self, call: Call) -> None:
        self.names = NAMES[call.get("entry", PLAIN)]
        self.layouts: dict[str, Layout] = {}
        self.device, self.options = self._read(call)
        self._tensors = [(field, type(call[field]), layout.dtype) for field, layout in self.layouts.items()]
        self._sizes = [field for field in vars(self.options) if field in SIZES]

    def resized(self, call: Call) -> Self | None:
        """A copy with the sizes of another call of the same layer. None if that has another class of tensor."""
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__.copy()
        layouts = other.layouts = {}
        for field, kind, dtype in self._tensors:
            if type(tensor := call[field]) is not kind:
                return None
            layouts[field] = _named(Layout, (tuple(tensor.shape), tensor.stride(), dtype))
        other.options = Problem()
        (scalars := other.options.__dict__).update(self.options.__dict__)
        for field in self._sizes:
            scalars[field] = count(self.names[field], call[field])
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
