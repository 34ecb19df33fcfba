"""A bundle: one zip file with a lockfile and the kernels that it pins. Nothing is ever extracted by a member's name."""

import io
import json
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from jitattn.core import config_files
from jitattn.core.errors import InputError
from jitattn.store import files, kernel_file, lockfile
from jitattn.store.kernel_file import DamagedError, KernelFile
from jitattn.store.lockfile import Lockfile, Pin

FORMAT = 1
MAX_BYTES = 2**30  # of all members, inflated
_MAX_RATIO = 50  # of that to the file's size, taken as at least 1 MiB. Cubins deflate to about a fifth.

_MANIFEST, _LOCKFILE = "bundle.json", "jitattn.lock"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError, OverflowError)


def write(path: Path, lock: Lockfile, kernels: Iterable[KernelFile]) -> None:
    members = {_MANIFEST: json.dumps({"format": FORMAT}).encode(), _LOCKFILE: lock.text().encode()}
    members |= {kernel_file.path_of(kernel.artifact.key, kernel.sha256): kernel.data for kernel in kernels}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(members.items()):
            member = zipfile.ZipInfo(name)  # dated 1980, whenever it is made
            member.create_system, member.external_attr = 3, (stat.S_IFREG | 0o644) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED, compresslevel=9)
    files.save(path, buffer.getvalue())


def is_bundle(path: Path) -> bool:
    """Also one that was cut short, and so lacks its list of members: the first of them is named at byte 30."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {_MANIFEST, _LOCKFILE} <= set(archive.namelist())
    except _ZIP_ERRORS:
        with path.open("rb") as file:
            start = file.read(30 + len(_MANIFEST))
        return start.startswith(b"PK") and start.endswith(_MANIFEST.encode())


def _members(archive: zipfile.ZipFile, size: int) -> dict[str, zipfile.ZipInfo]:
    """Judges them by what the archive says of them, before any is inflated."""
    members: dict[str, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        name = member.filename
        limit = config_files.MAX_BYTES if name in (_MANIFEST, _LOCKFILE) else kernel_file.MAX_BYTES
        if name.startswith("/") or ".." in name.split("/"):
            raise DamagedError(f"the path {name!r} leaves its folder")
        if member.file_size > limit:
            raise DamagedError(f"{name!r} inflates past the limit of {limit // 2**20} MiB")
        # Only for these two methods does zipfile stop inflating at the size that it is asked for.
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DamagedError(f"{name!r} is encrypted, or compressed by another method than deflate")
        if not name.endswith("/") and members.setdefault(name, member) is not member:
            raise DamagedError(f"it holds {name!r} twice")
    limit = min(MAX_BYTES, _MAX_RATIO * max(size, 2**20))
    if sum(member.file_size for member in members.values()) > limit:
        raise DamagedError(f"it inflates past the limit of {limit // 2**20} MiB for a file of its size")
    return members


def _kernel(data: bytes, pin: Pin) -> KernelFile:
    try:
        kernel = kernel_file.unpack(data, pin.key, pin.sha256)
    except DamagedError as error:
        raise DamagedError(f"{pin.name} for {pin.arch} cannot be used, as {error}") from None
    if Pin.of(kernel) != pin:
        raise DamagedError(f"{pin.name} for {pin.arch} is not the kernel that its lockfile describes")
    return kernel


class Bundle:
    """Opening one verifies all of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                self._verify(archive, _members(archive, path.stat().st_size))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        except (DamagedError, *_ZIP_ERRORS) as error:
            raise InputError(f"{path} is not a sound bundle: {error}. Copy it or create it again.") from None

    def _verify(self, archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo]) -> None:
        def take(name: str) -> bytes:
            if not (member := members.pop(name, None)):
                raise DamagedError(f"it lacks {name}")
            with archive.open(member) as file:
                return file.read(member.file_size + 1)

        manifest = config_files.parse(take(_MANIFEST).decode(), "JSON", f"{self.path}/{_MANIFEST}")
        config_files.check_format(manifest.get("format"), FORMAT, str(self.path))
        self.lockfile = lockfile.parse(take(_LOCKFILE).decode(), f"{self.path}/{_LOCKFILE}")
        listed = [(kernel_file.path_of(pin.key, pin.sha256), pin) for pin in self.lockfile.pins.values()]
        if unlisted := members.keys() - dict(listed):
            raise DamagedError(f"it holds {min(unlisted)!r}, which its lockfile does not list")
        self._kernels = {pin.key: _kernel(take(name), pin) for name, pin in listed}

    def builds(self, key: str) -> Iterator[tuple[KernelFile, Path]]:
        if key in self._kernels:
            yield self._kernels[key], self.path

    def __iter__(self) -> Iterator[KernelFile]:
        return iter(self._kernels.values())
