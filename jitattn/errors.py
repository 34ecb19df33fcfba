"""Errors about building, storing and launching. Bad arguments raise TypeError or ValueError instead."""


class JitAttnError(RuntimeError):
    """The base of jitattn's own errors."""


class CompileError(JitAttnError):
    """A compiler is missing, or refused a kernel."""


class LaunchError(JitAttnError):
    """The CUDA driver is missing, or refused to load or launch a kernel."""
