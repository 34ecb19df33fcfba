"""Hands a source to the compiler of its language."""

import importlib
from dataclasses import dataclass

from jitattn.compiler.recipe import Artifact, Recipe
from jitattn.compiler.source import Source, render


@dataclass(frozen=True, slots=True)
class Build:
    artifact: Artifact
    log: str  # with ptxas's account of registers and spills


def compile_rendered(source: Source) -> Build:
    """Each compiler is imported only now, so that a host that finds all its kernels needs neither."""
    build: Build
    if source.recipe.language == "cuda":
        build = importlib.import_module("jitattn.compiler.nvrtc").compile_source(source)
    else:
        build = importlib.import_module("jitattn.compiler.triton").compile_source(
            source.recipe, source.text, source.key
        )
    return build


def compile_recipe(recipe: Recipe) -> Build:
    return compile_rendered(render(recipe))
