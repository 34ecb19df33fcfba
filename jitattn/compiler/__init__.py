"""From a recipe to a binary: rendering, NVRTC and Triton. Nothing here knows of attention."""

from jitattn.compiler.build import compile_recipe, compile_rendered
from jitattn.compiler.recipe import Build
from jitattn.compiler.source import Source, key_of, render

__all__ = ["Build", "Source", "compile_recipe", "compile_rendered", "key_of", "render"]
