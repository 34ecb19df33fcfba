"""Making lockfiles, and holding them against this release's kernels."""

from jitattn import __version__, compiler
from jitattn.aot import build_list, parallel_build, warmup_file
from jitattn.aot.layer import Entry
from jitattn.aot.needs import Needs, check_whole
from jitattn.compiler.recipe import Recipe
from jitattn.core import settings
from jitattn.core.errors import StoreError
from jitattn.store import Found, Store
from jitattn.store.lockfile import Lockfile, Pin, identity_of


def entries_of(lock: Lockfile) -> list[Entry]:
    return warmup_file.entries({"layer": lock.layers}, {}, lock.origin)


def make(needs: Needs, origin: str, jobs: int | None, allow_partial: bool) -> tuple[Lockfile, list[Found]]:
    """Pins what this host would use with no lockfile in force. A file that exists must not pass for a whole one."""
    (entries, unserved), recipes = build_list.served(needs)
    check_whole(unserved, allow_partial, f"{origin} is not written.")
    if not entries:
        raise StoreError(f"No layer has a kernel, so {origin} is not written.")
    found = parallel_build.find_all(Store(settings.current(), None), recipes, jobs, progress=True)
    pins = {pin.identity: pin for pin in (Pin.of(each.kernel) for each in found)}
    return Lockfile(origin, __version__, [entry.table() for entry in sorted(entries)], pins), found


def current_recipes(lock: Lockfile, arch: str = "") -> list[Recipe]:
    """The recipes that the lockfile pins, for one target or all. Raises unless its keys are this release's."""
    recipes = build_list.recipes(entries := entries_of(lock))
    if lock.pins.keys() - set(map(identity_of, recipes)):  # it may have been made under JITATTN_BACKEND=triton
        everything = build_list.recipes(entries, all_backends=True)
        recipes = everything if lock.pins.keys() == set(map(identity_of, everything)) else recipes
    recipes = [recipe for recipe in recipes if arch in ("", recipe.arch)]
    ours = {identity_of(recipe): compiler.key_of(recipe) for recipe in recipes}
    theirs = {identity: pin.key for identity, pin in lock.pins.items() if arch in ("", pin.arch)}
    if differing := sorted(each for each in ours | theirs if ours.get(each) != theirs.get(each)):
        name, target, _ = first = differing[0]
        how = "is not pinned" if first not in theirs else "has changed" if first in ours else "is no longer used"
        more = f", and {len(differing) - 1} more differ" if len(differing) > 1 else ""
        raise StoreError(lock.outdated(f"{name} for {target} {how}{more}"))
    return recipes


def obtain(lock: Lockfile, jobs: int | None) -> list[Found]:
    return parallel_build.find_all(Store(settings.current(), lock), current_recipes(lock), jobs, progress=True)
