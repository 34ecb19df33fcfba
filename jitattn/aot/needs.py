"""What a config asks for: the layers to build, and those for which there is no kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from jitattn.aot.layer import Entry
from jitattn.core.errors import JitAttnError
from jitattn.core.log import warn_once


class Unserved(NamedTuple):
    layer: str
    reason: str

    def __str__(self) -> str:
        return f"{self.layer}: {self.reason}"


class Needs(NamedTuple):
    entries: list[Entry]
    unserved: list[Unserved]


def check_whole(unserved: Sequence[Unserved], allow_partial: bool, outcome: str) -> None:
    """`outcome` is a sentence on what became of the other layers."""
    if unserved and not allow_partial:
        listed = "".join(f"\n  {each}" for each in unserved)
        raise JitAttnError(
            f"These layers have no kernel:{listed}\n{outcome} "
            "To go on without them, pass --allow-partial, or allow_partial=True in Python."
        )
    for each in unserved:
        warn_once(f"No kernel for {each}")
