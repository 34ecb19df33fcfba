"""Hands a source to the compiler of its language."""

from dataclasses import dataclass

from jitattn.compiler.recipe import Artifact, Recipe
from jitattn.compiler.source import Source, render


@dataclass(frozen=True, slots=True)
class Build:
    artifact: Artifact
    log: str  # with ptxas's account of registers and spills


def compile_rendered(source: Source) -> Build:
    """Each compiler is imported only now, so that a host that finds all its kernels needs neither."""
    if source.recipe.language == "cuda":
        from jitattn.compiler import nvrtc

        return nvrtc.compile_source(source)
    from jitattn.compiler import triton

    return triton.compile_source(source.recipe, source.text, source.key)


def compile_recipe(recipe: Recipe) -> Build:
    return compile_rendered(render(recipe))
