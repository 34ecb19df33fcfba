"""Other libraries' interfaces, a module each. They map arguments and hold no logic. See docs/porting.md."""

from jitattn.compat.aliases import install

__all__ = ["install"]
