"""A folder of kernel files. Looking one up lists one small folder, takes no lock and writes nothing.

kernels/<key[:2]>/<key>/<sha256>.kernel   or .pinned, which only `clear` removes
locks/<key>.lock
logs/<key>.log                            of a compile that failed
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jitattn.core.log import warn_once
from jitattn.store import files, kernel_file
from jitattn.store.kernel_file import DIGEST, DamagedError, KernelFile, NewerFormatError

_KERNEL = rf"{DIGEST}\.(kernel|pinned)"
_ABANDONED_SECONDS = 3600  # a temporary file of this age has no writer


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    size: int
    modified: float

    @property
    def pinned(self) -> bool:
        return self.path.suffix == ".pinned"


def read(path: Path) -> KernelFile:
    with path.open("rb") as file:
        return kernel_file.unpack(file.read(kernel_file.MAX_BYTES), path.parent.name, path.stem)


def _listing(folder: Path | str, pattern: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return [entry for entry in found if re.fullmatch(pattern, entry.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        warn_once(f"{folder} cannot be read: {error.strerror}.")
        return []


def _entries(folder: Path | str, pattern: str) -> Iterator[Entry]:
    for found in _listing(folder, pattern):
        with contextlib.suppress(OSError):  # another process has just removed it
            status = found.stat(follow_symlinks=False)
            yield Entry(Path(found.path), status.st_size, status.st_mtime)


class Cache:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged: set[Path] = set()

    def builds(self, key: str) -> Iterator[tuple[KernelFile, Path]]:
        for found in _listing(self.path / kernel_file.folder_of(key), _KERNEL):
            path = Path(found.path)
            try:
                if not path.exists():  # since the listing it has been pinned, or evicted
                    path = path.with_suffix(".pinned")
                yield read(path), path
            except (FileNotFoundError, NewerFormatError):
                continue
            except DamagedError as error:
                self.damaged.add(path)
                warn_once(f"{path} is damaged and will not be used: {error}.")
            except OSError as error:
                warn_once(f"{path} cannot be read: {error.strerror}.")

    def __iter__(self) -> Iterator[KernelFile]:
        for entry in self.entries():
            with contextlib.suppress(DamagedError, OSError):
                yield read(entry.path)

    def put(self, kernel: KernelFile, *, pin: bool = False) -> Path:
        plain = self.path / kernel_file.path_of(kernel.artifact.key, kernel.sha256)
        pinned = plain.with_suffix(".pinned")
        replaced = {path for path in self.damaged.copy() if path.parent == plain.parent}
        path = pinned if pin or pinned.exists() or any(old.suffix == ".pinned" for old in replaced) else plain
        try:
            files.publish(path, kernel.data)
        except FileNotFoundError:  # a pruner removed the folder while it was empty
            files.publish(path, kernel.data)
        self.damaged -= replaced
        for old in (replaced | {plain}) - {path}:
            files.discard(old)
        return path

    def lock_path(self, key: str) -> Path:
        return self.path / "locks" / f"{key}.lock"

    def log_path(self, key: str) -> Path:
        return self.path / "logs" / f"{key}.log"

    def entries(self, pattern: str = _KERNEL) -> Iterator[Entry]:
        """Only what has our names in our places, and not through links: the folder may hold the user's files too."""
        for shard in _listing(self.path / "kernels", "[0-9a-f]{2}"):
            for folder in [] if shard.is_symlink() else _listing(shard.path, DIGEST):
                if not folder.is_symlink():
                    yield from _entries(folder.path, pattern)

    def litter(self) -> list[Entry]:
        """Logs, and what killed writers left."""
        logs = self.path / "logs"
        temporary = [*self.entries(files.TEMPORARY), *_entries(logs, files.TEMPORARY)]
        abandoned = [entry for entry in temporary if entry.modified < time.time() - _ABANDONED_SECONDS]
        return [*abandoned, *_entries(logs, rf"{DIGEST}\.log")]

    def surplus(self, max_size: int) -> list[Entry]:
        """The oldest kernels that are not pinned, as many as must go for the rest to fit."""
        entries = sorted(self.entries(), key=lambda entry: entry.modified)
        excess, chosen = sum(entry.size for entry in entries) - max_size, []
        for entry in entries:
            if excess > 0 and not entry.pinned:
                chosen.append(entry)
                excess -= entry.size
        return chosen

    def remove(self, entry: Entry) -> None:
        entry.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            entry.path.parent.rmdir()
