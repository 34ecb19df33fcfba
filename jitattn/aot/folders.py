"""The JSON files of a model, on disk or on the hub."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from jitattn.core import config_files
from jitattn.core.config_files import Table
from jitattn.core.errors import InputError

_FETCH_SECONDS = 10.0


def is_hub_name(config: str) -> bool:
    if config.lower().endswith((".json", ".toml", ".yaml", ".yml", ".lock")):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", config, re.ASCII))


@dataclass
class OnDisk:
    path: Path

    def origin(self, name: str) -> str:
        return str(self.path / name)

    def find(self, name: str) -> Table | None:
        path = self.path / name
        if not (path.exists() or path.is_symlink()):  # a broken link is a file that cannot be read
            return None
        return config_files.parse(config_files.read_text(path), "JSON", str(path))


@dataclass
class OnHub:
    address: str
    failure: str = ""  # why the hub cannot be asked

    def origin(self, name: str) -> str:
        return f"{self.address}/{name}"

    def find(self, name: str) -> Table | None:
        """Where the hub cannot be asked, a model that has been downloaded still has its files."""
        from huggingface_hub import errors, try_to_load_from_cache

        from jitattn.store import hub

        (repo, revision), origin = hub.split(self.address), self.origin(name)
        if not self.failure:
            try:
                data = hub.download(repo, revision, name, _FETCH_SECONDS)
            except errors.EntryNotFoundError:
                return None
            except Exception as error:
                self.failure = hub.reason(error)
            else:
                return config_files.parse(config_files.decode(data, origin), "JSON", origin)
        if isinstance(cached := try_to_load_from_cache(repo, name, revision=revision), str):
            return config_files.parse(config_files.read_text(Path(cached)), "JSON", origin)
        return None


Folder: TypeAlias = OnDisk | OnHub


def first_of(folder: Folder, names: tuple[str, ...]) -> tuple[str, Table]:
    for name in names:
        if (document := folder.find(name)) is not None:
            return name, document
    wanted = f"{', '.join(names[:-1])} or {names[-1]}"
    if isinstance(folder, OnDisk):
        raise InputError(f"The folder {folder.path} has no {wanted}.")
    cause = folder.failure or "the repository has none"
    raise InputError(f"{folder.address} is no file or folder, and the hub gave no {wanted} for it: {cause}.")
