"""Errors about building, storing and launching. Bad arguments raise TypeError or ValueError instead."""


class JitAttnError(RuntimeError):
    """The base of jitattn's own errors."""


class CompileError(JitAttnError):
    """A compiler is missing, or refused a kernel. `log` is all that it said."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class LaunchError(JitAttnError):
    """The CUDA driver is missing, or refused to load or launch a kernel."""


class StoreError(JitAttnError):
    """A kernel cannot be had as the settings demand, or cannot be kept."""


class NotBuiltError(StoreError):
    """A kernel is stored nowhere, and compiling is forbidden."""


class InputError(JitAttnError, ValueError):
    """A setting, an option or a file that the user gave is not understood."""
