import json
import os
from typing import Annotated, Any

from typer import Option

from jitattn.cli import options
from jitattn.core import settings
from jitattn.core.errors import StoreError
from jitattn.store.cache import Cache, Entry, read
from jitattn.store.kernel_file import DamagedError, NewerFormatError


def writable_cache() -> Cache:
    return Cache(settings.current().cache_dir)


def _row(entry: Entry) -> dict[str, Any]:
    """`state` is sound, damaged, unreadable or newer: of a later release's format."""
    path = entry.path
    row = {"key": path.parent.name, "sha256": path.stem, "path": str(path), "bytes": entry.size, "pinned": entry.pinned}
    try:
        built = read(path).artifact
    except DamagedError as error:
        return row | {"state": "newer" if isinstance(error, NewerFormatError) else "damaged", "reason": str(error)}
    except OSError as error:
        return row | {"state": "unreadable", "reason": error.strerror}
    facts = {"name": built.name, "arch": built.arch, "backend": built.language, "compiler": built.compiler}
    return facts | row | {"state": "sound"}


def _remove(cache: Cache, entries: list[Entry]) -> list[Entry]:
    for entry in entries:
        cache.remove(entry)
    return entries


def _report(removed: list[Entry]) -> None:
    print(f"Removed {options.counted(len(removed), 'file')}, {options.size(sum(entry.size for entry in removed))}.")


def directory() -> None:
    """Print the cache's folder."""
    print(writable_cache().path)


def listing(as_json: options.Json = False) -> None:
    """List the kernels in the cache, and their size in all."""
    cache = writable_cache()
    rows = sorted(map(_row, cache.entries()), key=lambda row: (row.get("name", ""), row.get("arch", ""), row["path"]))
    if as_json:
        print(json.dumps({"kernels": rows}, indent=2))
        return
    for row in rows:
        what = f"{row['arch']:8} {row['compiler']:27} {row['name']}" if "name" in row else row["reason"]
        print(f"{row['key'][:12]} {options.size(row['bytes']):>8}  {what}{' (pinned)' * row['pinned']}")
    used, limit = sum(row["bytes"] for row in rows), settings.current().cache_max_size
    print(f"{options.counted(len(rows))}, {options.size(used)} of {options.size(limit)}, in {cache.path}")


def verify() -> None:
    """Check every kernel against its checksum."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    cache = writable_cache()
    list(os.walk(cache.path / "kernels", onerror=refuse))  # a look-up passes over a folder that it cannot read
    rows = list(map(_row, cache.entries()))
    for row in rows:
        if row["state"] != "sound":
            print(f"{row['path']}: {row['reason']}")
    if faults := sum(row["state"] in ("damaged", "unreadable") for row in rows):
        raise StoreError(
            f"{faults} of {options.counted(len(rows))} cannot be used. `jitattn cache prune` removes damaged ones, "
            "and installing a bundle again repairs its own."
        )
    print(f"{options.counted(len(rows))}, none damaged.")


def prune(
    max_size: Annotated[str | None, Option(metavar="SIZE", help="Default: JITATTN_CACHE_MAX_SIZE.")] = None,
) -> None:
    """Remove what is damaged or abandoned, then the oldest kernels until the rest fit. Pinned ones stay."""
    settings.configure(cache_max_size=max_size)
    cache, limit = writable_cache(), settings.current().cache_max_size
    damaged = [entry for entry in cache.entries() if _row(entry)["state"] == "damaged"]
    _report(_remove(cache, damaged + cache.litter()) + _remove(cache, cache.surplus(limit)))


def clear() -> None:
    """Remove every kernel, pinned ones too. Files that jitattn did not write stay."""
    cache = writable_cache()
    _report(_remove(cache, [*cache.litter(), *cache.entries()]))
