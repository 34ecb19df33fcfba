"""What a set of configs asks for: entries, and the recipe of every kernel that they can need."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from jitattn.aot import file_values, reading, servers, training
from jitattn.aot.layer import Entry, Layer
from jitattn.aot.needs import Needs, Unserved, check_whole
from jitattn.aot.warmup_file import Choices
from jitattn.compiler.recipe import Recipe
from jitattn.core import devices, settings
from jitattn.core.errors import InputError, JitAttnError
from jitattn.core.variant import Variant
from jitattn.families import registry
from jitattn.store.lockfile import Identity, identity_of

MAX_KERNELS = 5000
MAX_VARIANTS = 20_000
_NODES_PER_VARIANT = 16  # code is generated for each variant of a hook, so a long one counts as several

Target: TypeAlias = tuple[Variant, str, bool]  # with an arch, and whether its backward pass is wanted


def needs_of(configs: Sequence[str], options: Mapping[str, object]) -> Needs:
    """`options` override the files. An entry with no target gets those of the GPUs present."""
    server = None if options.get("server") is None else servers.named(options["server"])
    overrides: Choices = file_values.parse({key: options[key] for key in options if key != "server"}, "The options")
    overrides = servers.with_page_sizes(overrides, server) if server else overrides
    found, unserved = [], []
    for config in configs:
        needs = reading.needs_of(config, overrides, for_server=bool(server))
        needs = servers.applied(needs, server) if server else needs
        unserved += needs.unserved
        for entry in needs.entries:
            if not (arch := entry.arch or tuple(sorted(devices.present_archs()))):
                raise InputError(f"There is no GPU here, and {config} names no arch. Pass one, as in --arch sm_90a.")
            found.append(entry := replace(entry, arch=arch))
            if entry.layer.train:
                training.warn_if_untrainable(entry)
    return Needs(list(dict.fromkeys(found)), list(dict.fromkeys(unserved)))


def read(configs: Sequence[str], options: Mapping[str, object]) -> list[Entry]:
    """The entries alone, with a warning for each layer that none can describe."""
    entries, unserved = needs_of(configs, options)
    check_whole(unserved, allow_partial=True, outcome="")
    return entries


def _variants(entries: Iterable[Entry]) -> dict[Target, Layer]:
    wanted: dict[Target, Layer] = {}
    covered: dict[tuple[tuple[Variant, ...], str, bool], set[int]] = {}  # page sizes, by what else makes a variant
    room = MAX_VARIANTS
    for entry in entries:
        kind, train = tuple(replace(entry, page_size=()).variants()), entry.layer.train
        for arch in entry.arch:
            if not (new := {0, *entry.page_size} - covered.setdefault((kind, arch, train), set())):
                continue
            covered[kind, arch, train] |= new
            for variant in replace(entry, page_size=tuple(new)).variants():
                if (variant, arch, train) not in wanted:
                    wanted[variant, arch, train] = entry.layer
                    room -= 1 + (len(variant.hooks.nodes) // _NODES_PER_VARIANT if variant.hooks else 0)
                if room < 0:
                    raise InputError(
                        f"The layers expand to more than the limit of {MAX_VARIANTS} variants, where one with long "
                        "hooks counts as several. Split them up."
                    )
    return wanted


def _cover(wanted: Iterable[Target], all_backends: bool = False) -> tuple[list[Recipe], dict[Target, str]]:
    """The recipes of the variants that have some, and why each other has none."""
    found: dict[Identity, Recipe] = {}
    refusals = {}
    all_backends |= settings.current().backend == registry.Backend.TRITON
    for variant, arch, train in wanted:
        try:
            own = registry.recipes_for(variant, arch, all_backends=all_backends, train=train)
            found |= {identity_of(recipe): recipe for recipe in own}
        except JitAttnError as error:
            refusals[variant, arch, train] = str(error)
        if len(found) > MAX_KERNELS:
            raise InputError(f"The layers need more than the limit of {MAX_KERNELS} kernels. Split them up.")
    return sorted(found.values(), key=identity_of), refusals


def recipes(entries: Iterable[Entry], all_backends: bool = False) -> list[Recipe]:
    """Raises unless every entry is served whole. `all_backends` lists what JITATTN_BACKEND=triton would add."""
    found, refusals = _cover(wanted := _variants(entries), all_backends)
    for target, reason in refusals.items():
        raise JitAttnError(f"The layer ({wanted[target]}) cannot be warmed up for {target[1]}. {reason}")
    return found


def served(needs: Needs) -> tuple[Needs, list[Recipe]]:
    """Moves each entry, on each target where it lacks a kernel, to the unserved. Also gives the others' recipes."""
    found, refusals = _cover(_variants(needs.entries))
    if not refusals:
        return needs, found
    entries, unserved = [], dict.fromkeys(needs.unserved)
    for entry in needs.entries:
        variants, kept = list(entry.variants()), []
        for arch in entry.arch:
            targets = ((variant, arch, entry.layer.train) for variant in variants)
            if reason := next(filter(None, map(refusals.get, targets)), None):
                unserved[Unserved(f"the layer ({entry.layer})", reason)] = None
            else:
                kept.append(arch)
        entries += [replace(entry, arch=tuple(kept))] * bool(kept)
    return Needs(list(dict.fromkeys(entries)), list(unserved)), recipes(entries)
