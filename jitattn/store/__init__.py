"""Where binaries come from: memory, caches, the hub or the compiler, whichever has one first."""

import functools

from jitattn import compiler, counts
from jitattn.compiler.recipe import Artifact, Recipe


@functools.cache
def obtain(recipe: Recipe) -> Artifact:
    counts.add("compiled")
    return compiler.compile_recipe(recipe).artifact
