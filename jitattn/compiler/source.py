"""A recipe's source text, and the key that stands for it."""

import dataclasses
import functools
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jitattn.compiler.recipe import LAUNCHER_ABI, Recipe
from jitattn.core.errors import CompileError

if TYPE_CHECKING:
    import jinja2

# A wheel holds the templates inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Source:
    """All that a compiler reads."""

    recipe: Recipe
    text: str
    headers: tuple[tuple[str, str], ...]  # the name and text of each file that `text` includes, however indirectly

    @property
    def key(self) -> str:
        described = [LAUNCHER_ABI, dataclasses.asdict(self.recipe), self.text, self.headers]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def listing(self) -> str:
        return "".join([self.text, *(f"\n// ---- {name}\n{text}" for name, text in self.headers)])


@functools.cache
def _environment(folder: Path) -> "jinja2.Environment":
    import jinja2  # most commands render nothing

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


@functools.cache
def _header(path: Path) -> tuple[str, list[str]]:
    """Its text, and what it includes."""
    return (text := path.read_text(encoding="utf-8")), _INCLUDE.findall(text)


def _headers(text: str, folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    wanted = _INCLUDE.findall(text)
    for name in wanted:
        if name not in found:
            found[name], included = _header(folder / name)
            wanted += included
    return found


def render(recipe: Recipe) -> Source:
    folder = TEMPLATES / recipe.language
    constants = dict(recipe.constants)
    try:
        template = _environment(folder).get_template(recipe.template)
        text = template.render(
            constants,
            constants=constants,
            parameters=recipe.parameters,
            generated_source=recipe.generated,
        )
        headers = _headers(text, folder) if recipe.language == "cuda" else {}
    except OSError as error:  # Jinja's TemplateNotFound among them
        raise CompileError(f"{recipe.name} needs a file that is not in {folder}: {error}. Reinstall jitattn.") from None
    return Source(recipe, text, tuple(sorted(headers.items())))


def key_of(recipe: Recipe) -> str:
    return render(recipe).key
