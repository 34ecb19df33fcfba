"""Writing files that a kill cannot leave half done, and locks between processes."""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from jitattn.core.errors import InputError, StoreError

TEMPORARY = r"\.jitattn-[0-9a-f]{16}\.tmp"
LOCK_SECONDS = 60.0


def publish(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, whole. A new file's mode follows the umask."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EEXIST, "It is not a regular file", str(path))
    temporary = path.with_name(f".jitattn-{os.urandom(8).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        discard(temporary)


def check_output(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Call it before the work, so that a slip costs neither minutes nor a file: an input, say, or uv.lock."""
    if str(path) == "-" or (path.exists() and not path.is_file()) or not path.absolute().parent.is_dir():
        raise InputError(f"The output is {path}, but must be a file in a folder that exists.")
    if not os.access(path.resolve().parent, os.W_OK):
        raise StoreError(f"{path} cannot be written, as its folder is read-only.")
    if path.exists() and path.stat().st_size and not is_of_kind(path):
        raise InputError(f"The output, {path}, is not a {kind}, and would be lost. Name another file, or remove it.")


def save(path: Path, data: bytes) -> None:
    """Publishes a file that the user named, which may be a link."""
    try:
        publish(path.resolve(), data)
    except OSError as error:
        raise StoreError(f"{path} cannot be written: {error.strerror}.") from None


def discard(path: Path) -> None:
    """Failed clean-up is never fatal: NFS refuses to remove a file that is open elsewhere."""
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Raises TimeoutError, naming the holder, or another OSError if the lock cannot be had at all.

    A killed holder frees the lock. The file is never deleted, or two processes could each lock one of that name.
    """
    import filelock  # a hit takes no lock

    lock, holder = filelock.FileLock(path), path.with_suffix(".holder")
    path.parent.mkdir(parents=True, exist_ok=True)
    for tries_left in reversed(range(3)):
        try:
            lock.acquire(timeout=LOCK_SECONDS)
            break
        except filelock.Timeout:
            who = "another process"
            with contextlib.suppress(OSError):
                who = holder.read_text(errors="replace")[:100]
            raise TimeoutError(f"{who} has held {path} for over {LOCK_SECONDS:g} s") from None
        except OSError as error:
            if error.errno != errno.ESTALE or not tries_left:
                raise
            time.sleep(0.05)
    try:
        with contextlib.suppress(OSError):
            discard(holder)
            with holder.open("x") as file:
                file.write(f"process {os.getpid()} on {os.uname().nodename}")
        yield
    finally:
        discard(holder)
        with contextlib.suppress(OSError):
            lock.release()
