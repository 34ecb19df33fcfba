"""The lockfile: which bytes serve each kernel."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from jitattn.compiler.recipe import Recipe
from jitattn.core import config_files, settings
from jitattn.core.config_files import Table
from jitattn.core.errors import InputError
from jitattn.store.kernel_file import DIGEST, KernelFile

FORMAT = 1

# A kernel's name, target and backend. Unlike its key, they outlive a change of template.
Identity: TypeAlias = tuple[str, str, str]

_BANNER = "# Written by `jitattn lock`. After an upgrade, run `jitattn lock --update` on it.\n"
_WORDS = r"[\w.+ -]{1,200}"
_PIN_FIELDS = {"name": _WORDS, "arch": _WORDS, "backend": _WORDS, "compiler": _WORDS, "key": DIGEST, "sha256": DIGEST}


def identity_of(recipe: Recipe) -> Identity:
    return recipe.name, recipe.arch, recipe.language


@dataclass(frozen=True, slots=True)
class Pin:
    name: str
    arch: str
    backend: str
    compiler: str
    key: str
    sha256: str

    @classmethod
    def of(cls, kernel: KernelFile) -> "Pin":
        return cls(*identity_of(kernel.recipe), kernel.artifact.compiler, kernel.artifact.key, kernel.sha256)

    @property
    def identity(self) -> Identity:
        return self.name, self.arch, self.backend


@dataclass(frozen=True, slots=True)
class Lockfile:
    origin: str  # for messages
    jitattn: str
    layers: list[Table]  # as in a warm-up file
    pins: dict[Identity, Pin]
    hub: str | None = None

    def text(self) -> str:
        import tomlkit

        head = {"format": FORMAT, "jitattn": self.jitattn} | ({"hub": self.hub} if self.hub else {})
        kernels = config_files.toml_tables("kernel", (dataclasses.asdict(pin) for _, pin in sorted(self.pins.items())))
        return _BANNER + tomlkit.dumps(head) + config_files.toml_tables("layer", self.layers) + kernels

    def outdated(self, difference: str) -> str:
        return (
            f"{self.origin}, written by jitattn {self.jitattn}, does not match the kernels of this release: "
            f"{difference}. Run `jitattn lock --update {self.origin}`, or install the release that wrote it."
        )


def _text(table: Table, key: str, pattern: str, origin: str) -> str:
    value = table.get(key)
    if not isinstance(value, str) or not re.fullmatch(pattern, value, re.ASCII):
        raise InputError(f"{origin} has a missing or malformed {key}: {config_files.brief(value)}. Lock it again.")
    return value


def _tables(document: Table, key: str, origin: str) -> list[Table]:
    tables = document.get(key)
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{origin} has no [[{key}]] tables, so it is cut short or is not a lockfile.")
    return tables


def parse(text: str, origin: str) -> Lockfile:
    document = config_files.parse(text, "TOML", origin)
    if "format" not in document:
        raise InputError(f"{origin} is not a lockfile, as it has no `format`. `jitattn lock --config` writes one.")
    config_files.check_format(document["format"], FORMAT, origin)
    config_files.check_keys(document, ("format", "jitattn", "hub", "layer", "kernel"), origin)
    pins: dict[Identity, Pin] = {}
    for number, table in enumerate(_tables(document, "kernel", origin), 1):
        place = f"{origin}, kernel {number},"
        config_files.check_keys(table, _PIN_FIELDS, place)
        pin = Pin(**{key: _text(table, key, pattern, place) for key, pattern in _PIN_FIELDS.items()})
        if pins.setdefault(pin.identity, pin) != pin:
            raise InputError(f"{origin} pins {pin.name} for {pin.arch} twice, as a merge may leave it. Lock it again.")
    try:
        hub = settings.parse_hub(document["hub"]) if "hub" in document else None
    except ValueError as error:
        raise InputError(f"{origin}: hub is {config_files.brief(document['hub'])}, but {error}.") from None
    return Lockfile(origin, _text(document, "jitattn", _WORDS, origin), _tables(document, "layer", origin), pins, hub)


def read(path: Path) -> Lockfile:
    return parse(config_files.read_text(path), str(path))


def is_lockfile(path: Path) -> bool:
    """Also one that a merge has damaged, since locking again is its cure."""
    try:
        text = config_files.read_text(path)
        return text.startswith(_BANNER) or bool(parse(text, str(path)))
    except InputError:
        return False
