"""A JIT compiler and cache for attention kernels."""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the names. Each is imported at its first use: commands need no torch, and servers no warm-up code.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
