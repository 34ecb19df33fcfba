"""Reading and writing the TOML, JSON and YAML that people save. Each library is imported at its first use."""

import codecs
import functools
import itertools
import json
import re
import reprlib
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from jitattn.core.errors import InputError

Table: TypeAlias = dict[str, Any]

MAX_BYTES = 4 * 2**20
MAX_ITEMS = 120_000  # a parser of TOML or YAML spends up to 1 KB on each. A lockfile at all other limits has 90,000.
_MAX_YAML_ITEMS = 20_000  # its parser takes 60 microseconds for each, and as long for 32 characters
_MAX_KEY_PARTS = 16  # tomllib's memory grows with their square

# What we read is ASCII, so these need only tell its width. Mac Roman takes any byte, as in a comment in Shift JIS.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "mac_roman"]

_TOML_COMMENT_OR_STRING = "|".join(
    ("#.*", r'"{3}(?:[^"\\]|\\[\s\S]|"(?!""))*+"*', "'{3}(?:[^']|'(?!''))*+'*", r'"(?:[^"\\\n]|\\.)*+"?', "'[^'\n]*'?")
)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return decode(data, str(path))


def decode(data: bytes, origin: str) -> str:
    from charset_normalizer import from_bytes

    if len(data) > MAX_BYTES:
        raise InputError(f"{origin} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    data = data.removeprefix(codecs.BOM_UTF8)  # or one stray byte would make three letters of it
    text = str(from_bytes(data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False).best())
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def _refuse_repeats(keys: Iterable[object]) -> None:
    """The last of two equal keys would win, and drop a layer in silence."""
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"the key {brief(repeated[0])} appears twice")


def _refuse_size(items: int) -> None:
    if items > MAX_ITEMS:
        raise OverflowError(f"it holds more than the limit of {MAX_ITEMS} keys and values")


def _toml(text: str) -> object:
    bare = re.sub(_TOML_COMMENT_OR_STRING, "", text)
    if re.search(rf"(?:\.[\w \t-]*+){{{_MAX_KEY_PARTS}}}", bare):
        raise OverflowError(f"a key has more than the limit of {_MAX_KEY_PARTS} dotted parts")
    _refuse_size(sum(map(bare.count, "=,.[{")))
    return tomllib.loads(text)


def _json(text: str) -> object:
    def table(pairs: list[tuple[str, Any]]) -> Table:
        if len(found := dict(pairs)) < len(pairs):
            _refuse_repeats([*found, *(key for key, value in pairs if value is not found[key] and value != found[key])])
        return found

    return json.loads(text, object_pairs_hook=table)


def _yaml(text: str) -> object:
    from ruamel.yaml import YAML, composer

    items = itertools.count(1 + len(text) // 32)

    class Counting(composer.Composer):
        def compose_node(self, parent: Any, index: Any) -> Any:
            if next(items) > _MAX_YAML_ITEMS:
                raise OverflowError(f"it passes YAML's limit of {_MAX_YAML_ITEMS} keys and values. Use TOML or JSON")
            return super().compose_node(parent, index)

    @functools.cache
    def size(node: Any) -> int:
        """With each alias written out, as a few lines can stand for a list of any size."""
        if node.id == "mapping":  # the library overlooks a repeat beside a `<<`
            _refuse_repeats(key.value for key, _ in node.value if key.id == "scalar")
            return 1 + sum(map(size, itertools.chain(*node.value)))
        return 1 + (sum(map(size, node.value)) if node.id == "sequence" else len(node.value) // 64)

    yaml = YAML(typ="safe", pure=True)  # the parser in C overflows its stack on deep nesting
    yaml.Composer, yaml.max_depth = Counting, 32
    if (root := yaml.compose(text)) is None:
        return None
    _refuse_size(size(root))
    return yaml.constructor.construct_document(root)


_PARSERS: dict[str, Callable[[str], object]] = {"TOML": _toml, "JSON": _json, "YAML": _yaml}


def syntax_of(path: Path, text: str) -> str:
    by_suffix = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
    return by_suffix.get(path.suffix.lower(), "JSON" if text.lstrip().startswith("{") else "TOML")


def _culprit(text: str, syntax: str, cause: str) -> str:
    """Parsers give a line's number, and say what they expected rather than what they found."""
    if not (numbers := re.findall(r"line (\d{1,9})", cause)):
        return ""
    line = "".join(text.split("\n", int(numbers[-1]))[int(numbers[-1]) - 1 :][:1])
    rule = " JSON allows no comments, and no comma before a closing bracket." if syntax == "JSON" else ""
    return f" That line is {brief(line)}.{rule}"


def parse(text: str, syntax: str, origin: str) -> Table:
    if not text.strip():
        raise InputError(f"{origin} is empty.")
    try:
        document = _PARSERS[syntax](text)
        repr(document)  # refuses an integer so long that no message could show it
    except ImportError:
        raise
    except OverflowError as error:
        raise InputError(f"{origin} is too large to read: {error}.") from None
    except Exception as error:  # a YAML tag on a value that it does not fit raises nearly anything
        cause = " ".join(str(error).partition("; use sys.")[0][:500].split())
        if isinstance(error, LookupError | AttributeError | AssertionError):
            cause = "a value does not fit its `!!` tag"
        raise InputError(f"{origin} is not valid {syntax}: {cause}.{_culprit(text, syntax, cause)}") from None
    if not isinstance(document, dict):
        raise InputError(f"{origin} must hold keys and their values, but holds {brief(document)}.")
    return document


def brief(value: object) -> str:
    """A value of any size, for a message."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring = 2, 80
    return shortener.repr(value)


def check_keys(table: Mapping[str, object], known: Collection[str], origin: str) -> None:
    for key in (key for key in table if key not in known):
        import difflib

        (nearest,) = difflib.get_close_matches(str(key)[:80].lower(), known, n=1, cutoff=0)
        raise InputError(
            f"{origin} has the unknown key {brief(key)}. Did you mean {nearest!r}? The keys are {', '.join(known)}."
        )


def check_format(found: object, newest: int, origin: str) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{origin} is not of the expected kind: its `format` is {brief(found)}.")
    if found > newest:
        raise InputError(f"{origin} has format {found}, but this release reads up to {newest}. Upgrade jitattn.")


def toml_tables(name: str, tables: Iterable[Mapping[str, object]]) -> str:
    import tomlkit

    def spelled(value: object) -> object:
        """A graph's JSON reads better without escapes."""
        return tomlkit.string(value, literal=True) if isinstance(value, str) and value.startswith('{"') else value

    return "".join(f"\n[[{name}]]\n" + tomlkit.dumps({key: spelled(each[key]) for key in each}) for each in tables)
