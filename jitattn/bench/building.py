"""Compiling the cases' kernels side by side, which their first calls would do one after another."""

import contextlib
from collections.abc import Iterable, Sequence

from jitattn import store
from jitattn.aot import parallel_build
from jitattn.bench.cases import Case
from jitattn.compiler.recipe import Recipe
from jitattn.core.errors import JitAttnError
from jitattn.core.problem import Device
from jitattn.core.targets import target_of
from jitattn.dispatch import selection
from jitattn.families import registry
from jitattn.families.registry import Backend


def build_ahead(
    cases: Iterable[Case], arch: str, jobs: int | None = None, *, train: bool = False, also: Sequence[Backend] = ()
) -> None:
    """For the backend that serves each case, and `also` for these."""
    recipes: list[Recipe] = []
    device = Device("cuda", 0, target_of(arch))
    for variant in dict.fromkeys(case.variant for case in cases):
        with contextlib.suppress(JitAttnError):  # a forced backend refuses it, as the case's result will say
            backend = selection.select_for_variant(variant, device, selection.forced_backend()).backend
            if arch and backend in registry.COMPILED:
                for each in (backend, *also):
                    recipes += registry.recipes_for(variant, arch, (each,), train=train)
    parallel_build.find_all(store.current(), list(dict.fromkeys(recipes)), jobs, progress=True)
