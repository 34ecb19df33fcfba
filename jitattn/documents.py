"""Reading the TOML, JSON and YAML that people save, and writing plain TOML."""

import codecs
import difflib
import json
import re
import reprlib
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from jitattn.errors import InputError

Table: TypeAlias = dict[str, Any]

MAX_BYTES = 4 * 2**20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return decode(data, str(path))


def decode(data: bytes, origin: str) -> str:
    if len(data) > MAX_BYTES:
        raise InputError(f"{origin} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    # Nothing that we read is outside ASCII, so a comment in another encoding does no harm.
    return re.sub(r"\r\n?", "\n", data.decode(encoding, errors="replace")).replace("\N{NO-BREAK SPACE}", " ")


def _refuse_repeats(keys: Iterable[object]) -> None:
    """JSON and YAML parsers keep the last of two equal keys, and would drop a layer in silence."""
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears twice")


def _json(text: str) -> object:
    def table(pairs: list[tuple[str, Any]]) -> Table:
        found = dict(pairs)
        _refuse_repeats([*found, *(key for key, value in pairs if value is not found[key] and value != found[key])])
        return found

    return json.loads(text, object_pairs_hook=table)


def _yaml(text: str) -> object:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            _refuse_repeats(str(key.value) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


_PARSERS: dict[str, Callable[[str], object]] = {"TOML": tomllib.loads, "JSON": _json, "YAML": _yaml}


def syntax_of(path: Path, text: str) -> str:
    by_suffix = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
    return by_suffix.get(path.suffix.lower(), "JSON" if text.lstrip().startswith("{") else "TOML")


def _culprit(text: str, syntax: str, error: Exception) -> str:
    """Parsers give a line's number, and say what they expected rather than what they found."""
    if not (numbers := re.findall(r"line (\d+)", str(error))):
        return ""
    line = "".join(text.split("\n")[int(numbers[-1]) - 1 :][:1])
    rule = " JSON allows no comments, and no comma before a closing bracket." if syntax == "JSON" else ""
    return f" That line is {brief(line)}.{rule}"


def parse(text: str, syntax: str, origin: str) -> Table:
    if not text.strip():
        raise InputError(f"{origin} is empty.")
    try:
        document = _PARSERS[syntax](text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid {syntax}: {error}.{_culprit(text, syntax, error)}") from None
    if not isinstance(document, dict):
        raise InputError(f"{origin} must hold keys and their values, but holds {brief(document)}.")
    return document


def brief(value: object) -> str:
    """A value for a message. A few lines of YAML can stand for a list of any size."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring = 2, 80
    return shortener.repr(value)


def check_keys(table: Mapping[str, object], known: Collection[str], origin: str) -> None:
    for key in table:
        if key not in known:
            (nearest,) = difflib.get_close_matches(str(key)[:80].lower(), known, n=1, cutoff=0)
            raise InputError(
                f"{origin} has the unknown key {brief(key)}. Did you mean {nearest!r}? The keys are {', '.join(known)}."
            )


def check_format(found: object, newest: int, origin: str) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{origin} is not of the expected kind: its `format` is {brief(found)}.")
    if found > newest:
        raise InputError(f"{origin} has format {found}, but this release reads up to {newest}. Upgrade jitattn.")


def _toml_value(value: object) -> str:
    """Numbers, booleans, ASCII strings and lists of them are spelled alike in JSON and TOML."""
    is_quoting = isinstance(value, str) and '"' in value and "'" not in value and value.isprintable()
    return f"'{value}'" if is_quoting else json.dumps(value)


def toml_pairs(table: Mapping[str, object]) -> list[str]:
    return [f"{key} = {_toml_value(value)}" for key, value in table.items()]


def toml_tables(name: str, tables: Iterable[Mapping[str, object]]) -> str:
    return "".join("\n".join(["", f"[[{name}]]", *toml_pairs(table), ""]) for table in tables)
