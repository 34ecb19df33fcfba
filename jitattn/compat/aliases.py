"""Makes other libraries' import names give our modules."""

import importlib
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path

from jitattn.core.errors import JitAttnError

# For each import name, the distribution that it stands in for, and its submodules.
_PACKAGES = {
    "flash_attn": ("flash-attn", ("bert_padding", "flash_attn_interface", "layers", "layers.rotary")),
    "flash_attn_interface": ("flash-attn-3", ()),
    "flash_mla": ("flash-mla", ()),
}


class _StandIn(importlib.metadata.Distribution):
    """Model code asks for a package's metadata before it imports the package."""

    def __init__(self, package: str) -> None:
        version = sys.modules[package].__version__
        self._files = {"METADATA": f"Name: {_PACKAGES[package][0]}\nVersion: {version}\n", "top_level.txt": package}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: object) -> Path:
        return Path(__file__).with_name(str(path))


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_: object, **__: object) -> None:
        return None

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[_StandIn]:
        wanted = context and context.name and context.name.lower().replace("_", "-")
        return (_StandIn(package) for package, (name, _) in _PACKAGES.items() if wanted in (None, name))


def install() -> None:
    """Makes `import flash_attn`, `flash_attn_interface` and `flash_mla` give the modules of `jitattn.compat`.

    Call it before the code that imports them. If one of them is already imported, it raises and changes nothing.
    """
    for package in _PACKAGES:
        if (found := sys.modules.get(package)) and not found.__name__.startswith(f"{__package__}."):
            raise JitAttnError(
                f"{package} is already imported, from {getattr(found, '__file__', None)}, and the code that imported "
                "it would keep it. Call jitattn.compat.install() before that import."
            )
    for package, (_, submodules) in _PACKAGES.items():
        for name in (package, *(f"{package}.{each}" for each in submodules)):
            sys.modules[name] = importlib.import_module(f"{__package__}.{name}")
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
