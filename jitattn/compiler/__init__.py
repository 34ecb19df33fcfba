"""From a recipe to a binary: rendering, NVRTC and Triton. Nothing here knows of attention."""

from jitattn.compiler.recipe import Build, Recipe
from jitattn.compiler.source import Source, key_of, render

__all__ = ["Build", "Source", "compile_recipe", "compile_rendered", "key_of", "render"]


def compile_rendered(source: Source) -> Build:
    """Each compiler is imported only now, so that a host that finds all its kernels needs neither."""
    if source.recipe.language == "cuda":
        from jitattn.compiler import nvrtc

        return nvrtc.compile_source(source)
    from jitattn.compiler import triton

    return triton.compile_source(source.recipe, source.text, source.key)


def compile_recipe(recipe: Recipe) -> Build:
    return compile_rendered(render(recipe))
