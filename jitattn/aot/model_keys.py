"""Reading single keys of another library's config, most of whose keys mean nothing to us."""

import difflib
from collections.abc import Collection

from jitattn.aot import file_values
from jitattn.core import config_files
from jitattn.core.config_files import Table
from jitattn.core.errors import InputError


def as_size(value: object, key: str, origin: str) -> int:
    try:
        return file_values.whole(1)(value)
    except ValueError as error:
        raise InputError(f"{origin}: {key} is {config_files.brief(value)}, but {error}.") from None


def size(table: Table, key: str, origin: str, default: int = 0) -> int:
    """The key is required unless it has a default."""
    if table.get(key) is not None:
        return as_size(table[key], key, origin)
    if not default:
        raise InputError(f"{origin} lacks {key}.")
    return default


def section(table: Table, key: str, origin: str) -> Table:
    if not isinstance(found := table.get(key) or {}, dict):
        raise InputError(f"{origin}: {key} is {config_files.brief(found)}, but must hold keys and their values.")
    return found


def refuse_typos(table: Table, wanted: Collection[str], origin: str, others: Collection[str] = ()) -> None:
    """A misspelt key would leave its default in force. A leading underscore is how such files switch a key off."""
    absent = [key for key in wanted if key not in table]
    for key, value in table.items():
        if value is None or key in wanted or key in others or key.startswith("_"):
            continue
        for meant in difflib.get_close_matches(key[:80].strip().lower().replace("-", "_"), absent, n=1, cutoff=0.88):
            raise InputError(f"{origin} has the unknown key {config_files.brief(key)}. Did you mean {meant!r}?")
