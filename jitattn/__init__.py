"""A JIT compiler and cache for attention kernels."""

import sys

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    _attach()
    return getattr(sys.modules[__name__], name)


def __dir__() -> list[str]:
    _attach()
    return __dir__()


def _attach() -> None:
    """__init__.pyi lists the names. Each is imported at its first use, and even that list is read only then."""
    import lazy_loader

    global __getattr__, __dir__, __all__
    __getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
