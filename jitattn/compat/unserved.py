"""The error for an argument that a library has and jitattn does not serve."""

from typing import NoReturn


def refuse(function: str, argument: str, way_out: str) -> NoReturn:
    raise NotImplementedError(f"{function} got {argument}, which jitattn does not serve. {way_out}")
