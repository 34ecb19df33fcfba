"""Compiling the cases' kernels side by side, which their first calls would do one after another."""

import contextlib
from collections.abc import Iterable

from jitattn import store
from jitattn.aot import parallel_build
from jitattn.bench.cases import Case
from jitattn.compiler.recipe import Recipe
from jitattn.core.errors import JitAttnError
from jitattn.core.problem import Device
from jitattn.core.targets import target_of
from jitattn.dispatch import selection
from jitattn.families import registry


def build_ahead(cases: Iterable[Case], arch: str, jobs: int | None = None, *, train: bool = False) -> None:
    recipes: list[Recipe] = []
    device = Device("cuda", 0, target_of(arch))
    for variant in dict.fromkeys(case.variant for case in cases):
        with contextlib.suppress(JitAttnError):  # a forced backend refuses it, as the case's result will say
            backend = selection.select_for_variant(variant, device, selection.forced_backend()).backend
            if arch and backend in registry.COMPILED:
                recipes += registry.recipes_for(variant, arch, (backend,), train=train)
                if train:  # that benchmark also times Triton
                    recipes += registry.recipes_for(variant, arch, (registry.Backend.TRITON,), train=True)
    parallel_build.find_all(store.current(), list(dict.fromkeys(recipes)), jobs, progress=True)
