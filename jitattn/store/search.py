"""The order in which places are asked for a kernel, and what is done when none has it."""

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jitattn import compiler
from jitattn.compiler import Source
from jitattn.compiler.recipe import Artifact, Recipe
from jitattn.core import counts, devices
from jitattn.core.errors import CompileError, InputError, NotBuiltError, StoreError
from jitattn.core.log import logger, rank, warn_once
from jitattn.core.settings import Settings
from jitattn.store import files, kernel_file
from jitattn.store.cache import Cache
from jitattn.store.kernel_file import KernelFile

if TYPE_CHECKING:  # a hit in the cache imports none of these
    from jitattn.store.bundle import Bundle
    from jitattn.store.hub import Hub, Offer
    from jitattn.store.lockfile import Lockfile, Pin

# Says which entry of a warm-up file covers the call that is being prepared. The store itself knows only recipes.
covering_entry: ContextVar[Callable[[], str] | None] = ContextVar("covering_entry", default=None)

_MAX_COMPARED = 2000


@dataclass(frozen=True, slots=True)
class Found:
    kernel: KernelFile
    source: Literal["compiled", "cache", "hub"]
    path: Path | None  # None: it could not be written, and is only in memory
    seconds: float = 0.0


def _open_prebuilt(path: Path) -> "Cache | Bundle":
    try:
        if path.is_dir():
            os.scandir(path / "kernels").close()
            return Cache(path)
        from jitattn.store.bundle import Bundle

        return Bundle(path)
    except OSError as error:
        raise InputError(
            f"JITATTN_PREBUILT: {path} is no readable cache ({error.filename}: {error.strerror})."
        ) from None
    except InputError as error:
        raise InputError(f"JITATTN_PREBUILT: {error}") from None


def _loads(build: "Artifact | Offer") -> bool:
    return build.cuda_major <= (devices.driver_cuda_major() or build.cuda_major)


def _preference(build: "Artifact | Offer") -> tuple[bool, list[int]]:
    """Of a key's builds, the greatest serves: the newest that the driver loads."""
    return _loads(build), [int(part) for part in re.findall(r"\d{1,9}", build.compiler)]


class Store:
    def __init__(self, settings: Settings, lockfile: "Lockfile | None") -> None:
        self.settings = settings
        self.lockfile = lockfile
        self.cache = Cache(settings.cache_dir)
        self.places = [*map(_open_prebuilt, settings.prebuilt), self.cache]
        self._found: dict[str, Found] = {}
        self._thread_locks: dict[str, threading.Lock] = {}

    @property
    def hub(self) -> "Hub | None":
        address = self.settings.hub or (self.lockfile and self.lockfile.hub)
        if not address or address == "off":
            return None
        from jitattn.store import hub

        return hub.at(address)

    def find(self, recipe: Recipe) -> Found:
        began = time.perf_counter()
        key = compiler.key_of(recipe)
        with self._thread_locks.setdefault(key, threading.Lock()):
            if key not in self._found:
                pin = self._pin(recipe, key)
                found = self._stored(key, pin) or self._produce(compiler.render(recipe), key, pin)
                self._found[key] = found = replace(found, seconds=time.perf_counter() - began)
                counts.add(found.source)
                facts = rank(), recipe.name, recipe.arch, recipe.language, found.source, found.seconds
                logger.info("rank %s: %s for %s, backend %s, source %s, %.3f s", *facts)
        return self._found[key]

    def _pin(self, recipe: Recipe, key: str) -> "Pin | None":
        if not self.lockfile:
            return None
        pin = self.lockfile.pins.get((recipe.name, recipe.arch, recipe.language))
        if pin and pin.key != key:
            raise StoreError(self.lockfile.outdated(f"{recipe.name} for {recipe.arch} has changed"))
        return pin

    def _builds(self, key: str) -> Iterator[Found]:
        for place in self.places:
            builds = sorted(place.builds(key), key=lambda build: _preference(build[0].artifact), reverse=True)
            yield from (Found(kernel, "cache", path) for kernel, path in builds)

    def _stored(self, key: str, pin: "Pin | None") -> Found | None:
        if pin:
            return next((found for found in self._builds(key) if found.kernel.sha256 == pin.sha256), None)
        return next((found for found in self._builds(key) if _loads(found.kernel.artifact)), None)

    def _offered(self, key: str, pin: "Pin | None") -> str | None:
        """The checksum of the build to fetch, if the hub has one that would serve."""
        offers = self.hub.index().get(key, []) if self.hub else []
        if pin:
            return pin.sha256 if any(offer.sha256 == pin.sha256 for offer in offers) else None
        best = max(filter(_loads, offers), key=lambda offer: (_preference(offer), offer.sha256), default=None)
        return best.sha256 if best else None

    def _produce(self, source: Source, key: str, pin: "Pin | None") -> Found:
        offered = self._offered(key, pin)  # before the lock, so that ranks wait for a dead hub together and not in turn
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(files.locked(self.cache.lock_path(key)))
            except TimeoutError as error:
                warn_once(f"Timed out waiting for {source.recipe.name}: {error}. Going on without the lock.")
            except OSError as error:  # the lock only saves work, and a cache that cannot be written is reported below
                logger.debug("No lock for %s: %s", source.recipe.name, error)
            if found := self._stored(key, pin):
                return found
            if offered and self.hub and (kernel := self.hub.fetch(key, offered)):
                return Found(kernel, "hub", self._keep(kernel))
            kernel = self._compile(source, key, pin)
            return Found(kernel, "compiled", self._keep(kernel))

    def _keep(self, kernel: KernelFile) -> Path | None:
        try:
            path = self.cache.put(kernel)
        except OSError as error:
            warn_once(
                f"The cache {self.cache.path} cannot be written ({error.strerror}), so kernels are kept in memory "
                "only. Set JITATTN_CACHE_DIR to a writable folder."
            )
            return None
        with contextlib.suppress(OSError):
            for entry in self.cache.surplus(self.settings.cache_max_size):
                if entry.path != path:  # other ranks are waiting for it
                    self.cache.remove(entry)
        return path

    def _compile(self, source: Source, key: str, pin: "Pin | None") -> KernelFile:
        recipe = source.recipe
        if self.settings.compile == "forbid":
            raise NotBuiltError(
                f"JITATTN_COMPILE is forbid, and {self._absence(recipe, key, pin)}{self._nearest(recipe)}"
            )
        if self.settings.compile == "warn":
            warn_once(f"Compiling, because {self._absence(recipe, key, pin)}")
        began = time.perf_counter()
        try:
            built = compiler.compile_rendered(source).artifact
        except CompileError as error:
            more = self._saved_log(source, error) if error.log else f"It is needed as {self._absence(recipe, key, pin)}"
            raise CompileError(f"{error}\n{more}", error.log) from None
        finally:
            counts.add("compile_seconds", time.perf_counter() - began)
        # A compiler of another name that gives the same binary has reproduced the pin.
        kernel = kernel_file.pack(recipe, replace(built, compiler=pin.compiler) if pin else built)
        if pin and self.lockfile and kernel.sha256 != pin.sha256:
            raise StoreError(
                f"{self.lockfile.origin} pins {recipe.name} for {recipe.arch} at SHA-256 {pin.sha256[:12]}, from "
                f"{pin.compiler}. No cache, bundle or hub has those bytes, and {built.compiler} here gives "
                "others. Install that compiler or the lockfile's bundle, or run "
                f"`jitattn lock --update {self.lockfile.origin}`."
            )
        return kernel

    def _saved_log(self, source: Source, error: CompileError) -> str:
        path = self.cache.log_path(source.key)
        try:
            files.publish(path, f"{error.log}\n\n{source.listing()}".encode())
        except OSError:
            return error.log
        return f"The log and the source are in {path}."

    def _absence(self, recipe: Recipe, key: str, pin: "Pin | None") -> str:
        searched = [str(place.path) for place in self.places]
        if hub := self.hub:
            searched.append(f"the hub {hub.address}" + (f" ({hub.failure})" if hub.failure else ""))
        lines = [f"{recipe.name} for {recipe.arch} (key {key[:12]}) is in none of: {', '.join(searched)}."]
        for found in self._builds(key):
            built = found.kernel.artifact
            fault = "is not the pinned one" if pin else f"needs {devices.driver_for(built.cuda_major)} or a later one"
            lines.append(f"The build by {built.compiler} in {found.path} {fault}.")
        for place in self.places:
            if isinstance(place, Cache):
                lines += [f"{path} is damaged." for path in place.damaged.copy() if path.parent.name == key]
        if pin and self.lockfile:
            lines.append(f"`jitattn warmup --lockfile {self.lockfile.origin}` obtains it where compiling is allowed.")
        elif entry := covering_entry.get():
            lines.append(f"`jitattn warmup` builds it from this entry of a warm-up file:{entry().rstrip()}")
        else:
            lines.append("`jitattn warmup` builds it where there is a compiler and compiling is allowed.")
        return "\n".join(lines)

    def _nearest(self, recipe: Recipe) -> str:
        """How the most similar stored kernel differs, which usually shows what the warm-up left out."""

        def differences(other: Recipe) -> list[str]:
            ours, theirs = ({"arch": each.arch, **dict(each.constants)} for each in (recipe, other))
            found = [f"{key} ({theirs.get(key)}, not {ours[key]})" for key in ours if ours[key] != theirs.get(key)]
            return found + ["its generated functions"] * (other.generated != recipe.generated)

        stored = itertools.islice(itertools.chain.from_iterable(self.places), _MAX_COMPARED)
        kin = [kernel.recipe for kernel in stored if kernel.recipe.template == recipe.template]
        if not kin:
            return ""
        nearest = min(kin, key=lambda other: (len(differences(other)), other.name))
        if not differences(nearest):
            return "" if any(self._builds(compiler.key_of(recipe))) else "\nAnother release of jitattn built one there."
        return f"\nThe nearest stored kernel is {nearest.name}, which differs in {', '.join(differences(nearest))}."
