"""`jitattn.warmup`, and the work of the command of that name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from jitattn import compiler, store
from jitattn.aot import build_list, locking, parallel_build, recording
from jitattn.aot.needs import Needs, check_whole
from jitattn.compiler.recipe import Recipe
from jitattn.core import config_files, devices, settings
from jitattn.core.errors import InputError, StoreError
from jitattn.core.log import warn_once
from jitattn.core.targets import arch_of
from jitattn.store import Found, Store
from jitattn.store.cache import Cache
from jitattn.store.kernel_file import KernelFile
from jitattn.store.lockfile import read as read_lockfile

StrPath: TypeAlias = str | os.PathLike[str]
Report: TypeAlias = dict[str, list[dict[str, Any]]]


def check_choice(configs: Sequence[str], lockfile: object, options: Mapping[str, object]) -> None:
    if bool(configs) == (lockfile is not None):
        raise InputError("Give either --config or --lockfile.")
    given = [name for name, value in options.items() if value is not None]
    if lockfile is not None and given:
        raise InputError(f"--{given[0].replace('_', '-')} goes with --config: a lockfile already says what to build.")


def pin(cache: Cache, kernel: KernelFile) -> Path:
    try:
        return cache.put(kernel, pin=True)
    except OSError as error:
        raise StoreError(
            f"The cache {cache.path} cannot be written ({error.strerror}). Set JITATTN_CACHE_DIR to a writable folder."
        ) from None


def _pinned(cache: Cache, found: Found) -> Found:
    """A server with no writable disk warms up too, from its bundle or its read-only cache."""
    if found.path and found.path.suffix == ".pinned" and found.path.is_relative_to(cache.path):
        return found
    try:
        return replace(found, path=pin(cache, found.kernel))
    except StoreError as error:
        warn_once(f"Nothing is pinned. {error}")
        return found


def _kernel(recipe: Recipe, found: Found | None) -> dict[str, Any]:
    key = found.kernel.artifact.key if found else compiler.key_of(recipe)
    kernel: dict[str, Any] = {"name": recipe.name, "key": key, "arch": recipe.arch, "backend": recipe.language}
    if found:
        path = found.path and str(found.path)
        kernel |= {
            "sha256": found.kernel.sha256,
            "path": path,
            "seconds": round(found.seconds, 3),
            "source": found.source,
        }
    return kernel


def run(
    configs: Sequence[str],
    lockfile: Path | None,
    options: Mapping[str, object],
    *,
    jobs: int | None,
    dry_run: bool,
    progress: bool,
) -> tuple[Needs, list[Recipe], Report]:
    check_choice(configs, lockfile, options)
    if lockfile:
        lock = read_lockfile(lockfile)
        needs, recipes = Needs(locking.entries_of(lock), []), locking.current_recipes(lock)
        in_force = settings.current().lockfile == lockfile.absolute()
        source = store.current() if in_force else Store(settings.current(), lock)
    else:
        needs, recipes = build_list.served(build_list.needs_of(configs, options))
        source = store.current()
        recording.check_lockfile("")
    found: Sequence[Found | None] = [None] * len(recipes)
    if not dry_run:
        found = obtained = parallel_build.find_all(source, recipes, jobs, progress=progress)
        if lockfile:
            found = [_pinned(source.cache, each) for each in obtained]
    layers = [layer.table() for layer in dict.fromkeys(entry.layer for entry in needs.entries)]
    unserved = [each._asdict() for each in needs.unserved]
    return needs, recipes, {"layers": layers, "kernels": list(map(_kernel, recipes, found)), "unserved": unserved}


def conclude(needs: Needs, allow_partial: bool, dry_run: bool) -> None:
    others = f"The kernels of the other layers are {'listed' if dry_run else 'ready'}."
    check_whole(needs.unserved, allow_partial, others if needs.entries else "There is no other layer.")


def _load(recipes: Sequence[Recipe]) -> None:
    """Onto torch's current device alone, since a context on each GPU would cost every rank memory on all of them."""
    if devices.driver_cuda_major() is None:
        return
    import torch

    if torch.cuda.is_available():
        from jitattn.runtime import kernel

        device, arch = torch.cuda.current_device(), devices.build_for(arch_of(*torch.cuda.get_device_capability()))
        for recipe in recipes:
            if recipe.arch == arch:
                kernel.load(recipe, device)


def warmup(
    config: StrPath | Sequence[StrPath] | None = None,
    *,
    lockfile: StrPath | None = None,
    arch: str | Sequence[str] | None = None,
    dtype: object = None,
    kv_dtype: object = None,
    page_size: int | Sequence[int] | None = None,
    tp: int | Sequence[int] | None = None,
    server: str | None = None,
    train: bool = False,
    jobs: int | None = None,
    dry_run: bool = False,
    allow_partial: bool = False,
) -> Report:
    """Obtain every kernel that a model can need, and load those that suit the current GPU, if there is one.

    `config` is a warm-up file, a model's or a pipeline's config, folder or hub name, or a list of these. The other
    arguments are the options of `jitattn warmup`, and the result is what that command prints with `--json`.

    If a layer has no kernel, the others are obtained and loaded, and then a `JitAttnError` names it. With
    `allow_partial`, a warning does.
    """
    given: Sequence[Any] = config if isinstance(config, list | tuple) else [] if config is None else [config]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        raise TypeError(f"config is {config_files.brief(config)}, but must be a path, a hub name or a list of these.")
    configs = [os.fspath(each) for each in given]
    options = {"arch": arch, "dtype": dtype, "kv_dtype": kv_dtype, "page_size": page_size, "tp": tp, "server": server}
    options["train"] = train or None
    path = None if lockfile is None else Path(lockfile)
    needs, recipes, report = run(configs, path, options, jobs=jobs, dry_run=dry_run, progress=False)
    if not dry_run:
        _load(recipes)
    conclude(needs, allow_partial, dry_run)
    return report
