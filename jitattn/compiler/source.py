"""A recipe's source text, and the key that stands for it."""

import dataclasses
import functools
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from jitattn.compiler.recipe import LAUNCHER_ABI, Recipe
from jitattn.core.errors import CompileError

if TYPE_CHECKING:
    import jinja2

# A wheel holds the templates inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)
_NAMED = re.compile(r'"([\w./]+\.(?:cuh|py|jinja))"')  # in a template, which must spell out all that it may include

Files: TypeAlias = tuple[tuple[str, str], ...]  # each one's name and text


@dataclass(frozen=True, slots=True)
class Source:
    """All that a compiler reads."""

    recipe: Recipe
    text: str
    files: Files  # the template, and all that it may include, however indirectly

    @property
    def key(self) -> str:
        return _key(self.recipe, self.files)

    @property
    def headers(self) -> dict[str, str]:
        return {name: text for name, text in self.files if name.endswith(".cuh")}

    def listing(self) -> str:
        return "".join([self.text, *(f"\n// ---- {name}\n{text}" for name, text in self.headers.items())])


def _key(recipe: Recipe, files: Files) -> str:
    described = [LAUNCHER_ABI, dataclasses.asdict(recipe), files]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


@functools.cache
def _read(path: Path) -> tuple[str, list[str]]:
    """Its text, and what it may include."""
    text = path.read_text(encoding="utf-8")
    return text, (_NAMED if path.suffix == ".jinja" else _INCLUDE).findall(text)


def _files(recipe: Recipe) -> Files:
    folder, found = TEMPLATES / recipe.language, dict[str, str]()
    wanted = [recipe.template, *_INCLUDE.findall(recipe.generated)]
    try:
        for name in wanted:
            if name not in found:
                found[name], included = _read(folder / name)
                wanted += included
    except OSError as error:
        raise CompileError(f"{recipe.name} needs a file that is not in {folder}: {error}. Reinstall jitattn.") from None
    return tuple(sorted(found.items()))


@functools.lru_cache(maxsize=64)
def _environment(files: Files) -> "jinja2.Environment":
    """It has no other file, so a key covers all that was rendered. New options here need a new LAUNCHER_ABI."""
    import jinja2

    return jinja2.Environment(
        loader=jinja2.DictLoader(dict(files)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(recipe: Recipe) -> Source:
    files, constants = _files(recipe), dict(recipe.constants)
    more = {"constants": constants, "parameters": recipe.parameters, "generated_source": recipe.generated}
    return Source(recipe, _environment(files).get_template(recipe.template).render(constants, **more), files)


def key_of(recipe: Recipe) -> str:
    """It renders nothing, as Jinja would take a third of the time of a first call from the cache."""
    return _key(recipe, _files(recipe))
