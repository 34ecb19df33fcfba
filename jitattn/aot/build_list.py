"""What a set of configs asks for: entries, and the recipe of every kernel that they can need."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from jitattn.aot import file_values, model_config, warmup_file
from jitattn.aot.layer import Entry, Layer
from jitattn.compiler.recipe import Recipe
from jitattn.core import config_files, devices, settings
from jitattn.core.errors import InputError, JitAttnError
from jitattn.core.variant import Variant
from jitattn.families import registry
from jitattn.store.lockfile import Identity, identity_of

MAX_KERNELS = 5000
MAX_VARIANTS = 20_000
_NODES_PER_VARIANT = 16  # code is generated for each variant of a hook, so a long one counts as several


def _read(config: str, overrides: warmup_file.Choices) -> list[Entry]:
    path = settings.parse_path(config)
    if path.is_dir():
        path /= "config.json"
    on_hub = not path.exists() and model_config.is_hub_name(config)
    text, origin = (model_config.fetch(config), config) if on_hub else (config_files.read_text(path), str(path))
    syntax = "JSON" if on_hub else config_files.syntax_of(path, text)
    document = config_files.parse(text, syntax, origin)
    if "kernel" in document and "jitattn" in document:
        raise InputError(f"{origin} is a lockfile. Pass it as --lockfile.")
    if model_config.is_model(document):
        if syntax != "JSON":
            raise InputError(f"{origin} has the keys of a model's config, which must be JSON.")
        return model_config.entries(document, overrides, origin)
    return warmup_file.entries(document, overrides, origin)


def read(configs: Sequence[str], options: Mapping[str, object]) -> list[Entry]:
    """`options` override the files. An entry with no target gets those of the GPUs present."""
    overrides = file_values.parse(options, "The options")
    found = []
    for config in configs:
        for entry in _read(config, overrides):
            if not (arch := entry.arch or tuple(sorted(devices.present_archs()))):
                raise InputError(f"There is no GPU here, and {config} names no arch. Pass one, as in --arch sm_90a.")
            found.append(replace(entry, arch=arch))
    return list(dict.fromkeys(found))


def recipes(entries: Iterable[Entry]) -> list[Recipe]:
    wanted: dict[tuple[Variant, str], Layer] = {}
    covered: dict[tuple[tuple[Variant, ...], str], set[int]] = {}  # page sizes, by what else makes a variant
    room = MAX_VARIANTS
    for entry in entries:
        kind = tuple(replace(entry, page_size=()).variants())
        for arch in entry.arch:
            if not (new := {0, *entry.page_size} - covered.setdefault((kind, arch), set())):
                continue
            covered[kind, arch] |= new
            for variant in replace(entry, page_size=tuple(new)).variants():
                if (variant, arch) not in wanted:
                    wanted[variant, arch] = entry.layer
                    room -= 1 + (len(variant.hooks.nodes) // _NODES_PER_VARIANT if variant.hooks else 0)
                if room < 0:
                    raise InputError(
                        f"The layers expand to more than the limit of {MAX_VARIANTS} variants, where one with long "
                        "hooks counts as several. Split them up."
                    )
    found: dict[Identity, Recipe] = {}
    for variant, arch in wanted:
        try:
            found |= {identity_of(recipe): recipe for recipe in registry.recipes_for(variant, arch)}
        except JitAttnError as error:
            raise JitAttnError(
                f"The layer ({wanted[variant, arch]}) cannot be warmed up for {arch}. {error} Its calls run on the "
                "torch backend: to warm up the other layers, list them in a warm-up file."
            ) from None
        if len(found) > MAX_KERNELS:
            raise InputError(f"The layers need more than the limit of {MAX_KERNELS} kernels. Split them up.")
    return sorted(found.values(), key=identity_of)
