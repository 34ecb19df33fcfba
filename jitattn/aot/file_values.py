"""The values of a warm-up file and of the options that override them, however people spell them."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from jitattn.core import config_files, options, targets
from jitattn.core.dtypes import parse_dtype
from jitattn.core.errors import InputError
from jitattn.core.scalars import LARGEST_LIMIT
from jitattn.hooks.ir.graph import Hooks

_MAX_LISTED = 20_000


def _number(value: object) -> float:
    """NaN, which fails every comparison, for what is not a number."""
    try:
        return float(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def whole(lowest: int, highest: int = LARGEST_LIMIT) -> Callable[[object], int]:
    def parse(value: object) -> int:
        number = _number(value)
        if not (lowest <= number <= highest and number.is_integer()):
            raise ValueError(f"must be a whole number from {lowest} to {highest}")
        return int(number)

    return parse


def _real(value: object) -> float:
    if not math.isfinite(number := _number(value)):
        raise ValueError("must be a number")
    return number


def _cap(value: object) -> float:
    if not 0 <= (number := _number(value)) < math.inf:
        raise ValueError("must be a positive number, or 0 for none")
    return number


def _probability(value: object) -> float:
    if not 0 <= (number := _number(value)) <= 1:
        raise ValueError("must be a number from 0 to 1")
    return number


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("must be true or false")
    return word in ("true", "yes", "on", "1")


def _kv_dtype(value: object) -> str:
    return "auto" if str(value).strip().lower() == "auto" else parse_dtype(value)


def _arch(value: object) -> str:
    try:
        return targets.parse_build(value)
    except InputError:
        raise ValueError("must be a GPU architecture, such as sm_90a, 9.0 or H100") from None


def _window(value: object) -> tuple[int, int]:
    # One number is refused, since libraries differ by one on what it means.
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("must be [left, right], with -1 for no limit: a sliding window of 4096 tokens is [4095, 0]")
    return whole(-1)(value[0]), whole(-1)(value[1])


def _block_mask(value: object) -> str:
    word = re.sub(r"[\s-]", "_", str(value).strip().lower())
    if word not in ("none", "shared", "per_head"):
        raise ValueError("must be none, shared or per_head")
    return word


def _hooks(value: object) -> str:
    """In the one spelling that a graph has, whatever its spaces and the order of its keys."""
    try:
        return Hooks.from_json(str(value), "This").to_json() if str(value).strip() else ""
    except InputError as error:
        raise ValueError(f"must be a string of JSON, as JITATTN_RECORD writes it. {str(error).rstrip('.')}") from None


_OF_KINDS: dict[options.Kind, Callable[[object], Any]] = {
    options.COUNT: whole(0),
    options.REAL: _real,
    options.CAP: _cap,
    options.PROBABILITY: _probability,
}

PARSERS: dict[str, Callable[[object], Any]] = {
    "heads": whole(1, 2**16),
    "kv_heads": whole(1, 2**16),
    "head_dim": whole(1, 2**16),
    "head_dim_v": whole(1, 2**16),
    "causal": _flag,
    "window": _window,
    **{each.file_key: _OF_KINDS.get(each.kind, _flag) for each in options.IN_FILES},
    "custom_mask": _flag,
    "block_mask": _block_mask,
    "hooks": _hooks,
    "train": _flag,
    "arch": _arch,
    "dtype": parse_dtype,
    "kv_dtype": _kv_dtype,
    "page_size": whole(0, 2**20),
    "tp": whole(1, 2**16),
}


def _items(key: str, value: object) -> list[object]:
    if key == "window":
        nested = isinstance(value, list) and value and isinstance(value[0], list)
        return list(value) if nested and isinstance(value, list) else [value]
    items = list(value) if isinstance(value, list | tuple) else [value]
    if key not in ("arch", "dtype", "kv_dtype", "page_size", "tp"):  # "1,024" is no list of chunks
        return items
    return [
        part for item in items for part in (re.split("[,;]", item.strip(",; ")) if isinstance(item, str) else [item])
    ]


def parse(table: Mapping[str, object], origin: str) -> dict[str, tuple[Any, ...]]:
    """The distinct values of each key. A single value stands for a list of one, and a null for no key."""
    config_files.check_keys(table, PARSERS, origin)
    parsed = {}
    for key, value in table.items():
        if value is None:
            continue
        found, items = [], _items(key, value)
        if len(items) > _MAX_LISTED:
            raise InputError(f"{origin}: {key} has more than the limit of {_MAX_LISTED} values. Shorten it.")
        for item in dict(zip(map(repr, items), items, strict=True)).values():  # each spelling once
            try:
                if key != "window" and not isinstance(item, str | int | float):
                    item = config_files.brief(item)  # a torch.dtype says its name, and anything else is refused
                found.append(PARSERS[key](item))
            except ValueError as error:
                raise InputError(f"{origin}: {key} is {config_files.brief(item)}, but {error}.") from None
        if not found and key not in ("page_size", "arch"):
            raise InputError(f"{origin}: {key} is an empty list, so nothing would be built. Give it a value.")
        parsed[key] = tuple(dict.fromkeys(found))
    return parsed
