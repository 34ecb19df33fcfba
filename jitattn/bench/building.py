"""Compiling the cases' kernels side by side, which their first calls would do one after another."""

import contextlib
from collections.abc import Iterable

from jitattn import store
from jitattn.backends import selector
from jitattn.bench.cases import Case
from jitattn.compiler.recipe import Recipe
from jitattn.errors import JitAttnError
from jitattn.problem import Device
from jitattn.warming import parallel


def build_ahead(cases: Iterable[Case], arch: str, jobs: int | None = None) -> None:
    recipes: list[Recipe] = []
    for variant in dict.fromkeys(case.variant for case in cases):
        with contextlib.suppress(JitAttnError):  # a forced backend refuses it, as the case's result will say
            backend = selector.select_for_variant(variant, Device("cuda", 0, arch), selector.forced_backend()).backend
            if arch and backend in selector.COMPILED:
                recipes += selector.implementation(backend).recipes(variant, arch)
    parallel.find_all(store.current(), list(dict.fromkeys(recipes)), jobs, progress=True)
