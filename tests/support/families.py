"""Reaching into the registry."""

import jitattn
from jitattn.core.options import Op
from jitattn.families import registry


def family(name):
    return next(each for backend in registry.Backend for each in registry.families_of(backend) if each.name == name)


def change(monkeypatch, name, **fields):
    for field, value in fields.items():
        monkeypatch.setitem(vars(family(name)), field, value)
    jitattn.configure()  # families are frozen, so a layer remembers which one serves it


def compiled_families():
    return [each for backend in registry.COMPILED for each in registry.families_of(backend)]


def attention_recipes(backend, variant, arch):
    found = registry.candidates(registry.Backend(backend), Op.FORWARD, variant, arch)
    return [
        *dict.fromkeys(
            recipe
            for each in found
            if not each.variant_refusal(variant, arch)
            for recipe in each.recipes(variant, arch)
        )
    ]
