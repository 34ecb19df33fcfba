"""Settings. Each is an environment variable, JITATTN_<NAME>, and an argument of `configure`, which wins."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, cast

import platformdirs

from jitattn.core.errors import InputError
from jitattn.core.log import logger
from jitattn.core.targets import parse_arch

BACKENDS = ("cuda", "triton", "torch", "flash_attn", "flashinfer", "xformers")

Switch: TypeAlias = Literal["on", "off", "required"]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Settings:
    cache_dir: Path
    cache_max_size: int = 10**9
    prebuilt: tuple[Path, ...] = ()
    lockfile: Path | None = None
    hub: str | None = None  # "owner/repo[@revision]" or "off"; None: the lockfile's
    compile: Literal["allow", "warn", "forbid"] = "allow"
    backend: str | None = None
    arch: str | None = None  # whose kernels every GPU runs, in place of its own
    log: str = "warning"
    record: Path | None = None

    @property
    def paged_decode(self) -> Switch:
        """Unlike the rest, read at every use: the servers that call the gate flip it as they run."""
        return cast(Switch, _read("paged_decode", _overrides) or "on")


def parse_size(value: object) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not found:
        raise ValueError("must be a size, such as 500MB or 2GiB")
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def parse_hub(value: object) -> str:
    text = str(value).strip()
    if text.lower() == "off":
        return "off"
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", text, re.ASCII) or ".." in text:
        raise ValueError("must be owner/repo, owner/repo@revision or off")
    return text


def parse_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must be a path")
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111, as pathlib raises for a user with no home


def _paths(value: object) -> tuple[Path, ...]:
    if isinstance(value, str):
        value = value.split(":")
    return tuple(parse_path(path) for path in (value if isinstance(value, list | tuple) else [value]) if path != "")


def _arch(value: object) -> str:
    try:
        return parse_arch(value)
    except InputError:
        raise ValueError("must be a GPU architecture, such as sm_80, 8.6 or A100") from None


def _one_of(*choices: str, **spellings: str) -> Callable[[object], str]:
    meanings = {word: choice for choice in choices for word in (choice, *spellings.get(choice, "").split())}

    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in meanings:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return meanings[word]

    return parse


_PARSERS: dict[str, Callable[[object], object]] = {
    "cache_dir": parse_path,
    "cache_max_size": parse_size,
    "prebuilt": _paths,
    "lockfile": parse_path,
    "hub": parse_hub,
    "compile": _one_of("allow", "warn", "forbid"),
    "backend": _one_of(*BACKENDS),
    "arch": _arch,
    "paged_decode": _one_of("on", "off", "required", on="1 true yes", off="0 false no disabled disable"),
    "log": _one_of("debug", "info", "warning", "error", warning="warn"),
    "record": parse_path,
}

_overrides: dict[str, object] = {}
_callbacks: list[Callable[[], object]] = []
_current: Settings | None = None


def _read(name: str, overrides: Mapping[str, object]) -> Any:
    """The setting's value, or None if it is not set."""
    label = name if name in overrides else f"JITATTN_{name.upper()}"
    value = overrides[name] if name in overrides else os.environ.get(label, "").strip()
    try:
        return None if value == "" else _PARSERS[name](value)
    except ValueError as error:
        raise InputError(f"{label} is {value!r}, but {error}.") from None


def _user_cache() -> Path:
    """A user with no home gets a folder that cannot be made, never a shared one where others could plant kernels."""
    with contextlib.suppress(RuntimeError):
        if (path := platformdirs.user_cache_path("jitattn")).is_absolute():
            return path
    return Path("/nonexistent/.cache/jitattn")


def _load(overrides: Mapping[str, object]) -> Settings:
    values = {name: value for name in _PARSERS if (value := _read(name, overrides)) is not None}
    values.pop("paged_decode", None)
    if "cache_dir" not in values:
        values["cache_dir"] = _user_cache()
    if "log" in values or not logger.level or _current is not None:  # else the application has chosen a level
        logger.setLevel(values.get("log", "warning").upper())
    return Settings(**values)


def current() -> Settings:
    global _current
    if _current is None:
        _current = _load(_overrides)
    return _current


def configure(**settings: object) -> None:
    """Change settings for this process, and read the environment again.

    Takes `cache_dir`, `cache_max_size`, `prebuilt`, `lockfile`, `hub`, `compile`, `backend`, `arch`, `paged_decode`,
    `log` and `record`, with the values of the JITATTN_* variables of the same names. None hands a setting back to its
    variable. If a value is not understood, nothing changes.
    """
    global _current, _overrides
    if unknown := settings.keys() - _PARSERS.keys():
        raise TypeError(f"configure() has no setting {min(unknown)!r}. Its settings are {', '.join(_PARSERS)}.")
    overrides = {name: value for name, value in (_overrides | settings).items() if value is not None}
    _current, _overrides = _load(overrides), overrides
    for callback in _callbacks:
        callback()


def on_change(callback: Callable[[], object]) -> None:
    _callbacks.append(callback)


def remembered(function: F) -> F:
    """`functools.cache`, for results that depend on the settings."""
    cached = functools.cache(function)
    on_change(cached.cache_clear)
    return cast(F, cached)
