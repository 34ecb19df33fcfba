"""What a backend offers. Each is a module or a package with these functions at its top level."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeAlias

from jitattn.compiler.recipe import Recipe
from jitattn.problem import AppendProblem, Extras, Operands, Problem
from jitattn.variant import Variant

if TYPE_CHECKING:
    from torch import Tensor

# Fills `out`, and `lse` if there is one, for any tensors that have the problem's layouts.
Runner: TypeAlias = Callable[["Operands[Tensor]", Extras], None]

# Takes the fields of `AppendOperands`. Writes the caches, `new_seqlens`, and `rotated_q` if there is one.
AppendRunner: TypeAlias = Callable[..., None]


class Implementation(Protocol):
    """Only `prepare` may import torch: the rest serves warm-up, on hosts with no GPU."""

    def variant_refusal(self, variant: Variant, arch: str) -> str | None:
        """Why this backend has no kernel for the variant on that target, or None if it has."""

    def recipes(self, variant: Variant, arch: str) -> tuple[Recipe, ...]:
        """Every kernel that `prepare` can pick for a variant that this backend serves."""

    def refusal(self, problem: Problem) -> str | None:
        """Why this backend cannot serve the call, or None if it can."""

    def prepare(self, problem: Problem) -> Runner:
        """Obtain the kernels and do the launch arithmetic. A server pays for this at every step, so keep it cheap."""


class Appender(Implementation, Protocol):
    """A backend that also writes new tokens into a cache, for every variant whose attention it serves."""

    def append_recipes(self, variant: Variant, arch: str) -> tuple[Recipe, ...]:
        """Every kernel that `prepare_append` can pick for a variant that this backend serves."""

    def append_refusal(self, problem: AppendProblem) -> str | None:
        """Why this backend cannot serve the append, or None if it can."""

    def prepare_append(self, problem: AppendProblem) -> AppendRunner:
        """As `prepare`."""
