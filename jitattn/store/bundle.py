"""A bundle: one zip file with a lockfile and the kernels that it pins. Nothing is ever extracted by a member's name."""

import io
import json
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from jitattn import documents
from jitattn.errors import InputError
from jitattn.store import files, kernel_file, lockfile
from jitattn.store.kernel_file import DamagedError, KernelFile
from jitattn.store.lockfile import Lockfile, Pin

FORMAT = 1
MAX_BYTES = 2**30  # of all members, inflated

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


def _inflate(archive: zipfile.ZipFile) -> dict[str, bytes]:
    members: dict[str, bytes] = {}
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise DamagedError(f"it inflates past the limit of {MAX_BYTES // 2**20} MiB")
    for member in archive.infolist():
        name = member.filename
        if name.startswith("/") or ".." in name.split("/"):
            raise DamagedError(f"the path {name!r} leaves its folder")
        if member.file_size > kernel_file.MAX_BYTES:
            raise DamagedError(f"{name!r} inflates past the limit of {kernel_file.MAX_BYTES // 2**20} MiB")
        if name in members:
            raise DamagedError(f"it holds {name!r} twice")
        # Only for these two methods does zipfile stop inflating at the size that it is asked for.
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DamagedError(f"{name!r} is encrypted, or compressed by another method than deflate")
        if not name.endswith("/"):
            with archive.open(member) as file:
                members[name] = file.read(member.file_size + 1)
    return members


def _take(members: dict[str, bytes], name: str) -> bytes:
    if name not in members:
        raise DamagedError(f"it lacks {name}")
    return members.pop(name)


def _kernel(members: dict[str, bytes], pin: Pin) -> KernelFile:
    data = _take(members, kernel_file.path_of(pin.key, pin.sha256))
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
                self._verify(_inflate(archive))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        except (DamagedError, *_ZIP_ERRORS) as error:
            raise InputError(f"{path} is not a sound bundle: {error}. Copy it or create it again.") from None

    def _verify(self, members: dict[str, bytes]) -> None:
        def text(name: str) -> str:
            return documents.decode(_take(members, name), f"{self.path}/{name}")

        manifest = documents.parse(text(_MANIFEST), "JSON", f"{self.path}/{_MANIFEST}")
        documents.check_format(manifest.get("format"), FORMAT, str(self.path))
        self.lockfile = lockfile.parse(text(_LOCKFILE), f"{self.path}/{_LOCKFILE}")
        self._kernels = {pin.key: _kernel(members, pin) for pin in self.lockfile.pins.values()}
        if members:
            raise DamagedError(f"it holds {min(members)!r}, which its lockfile does not list")

    def builds(self, key: str) -> Iterator[tuple[KernelFile, Path]]:
        if key in self._kernels:
            yield self._kernels[key], self.path

    def __iter__(self) -> Iterator[KernelFile]:
        return iter(self._kernels.values())
